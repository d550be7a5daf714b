// Marks the buckets and the saved values that lie off the device.

#include "dialect/Ops.h"
#include "passes/Passes.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_OFFLOAD
#include "passes/Passes.h.inc"

namespace {

struct OffloadPass : impl::OffloadBase<OffloadPass> {
  using Base::Base;

  void runOnOperation() override {
    for (BucketOp bucket : getOperation().getOps<BucketOp>()) {
      if (bucket.getFixed() || bucket.getWhole())
        continue;
      bucket.setWeightsOffloaded(parameters);
      bucket.setGradientsOffloaded(optimizer);
    }
    getOperation().walk([&](SaveOp save) { save.setOffloaded(activations); });
  }
};

} // namespace
} // namespace dsx
