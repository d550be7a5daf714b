// Fits the backward to the cotangents that arrive.

#include "passes/Passes.h"
#include "passes/analysis/GradientFlow.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_SPECIALIZEBACKWARD
#include "passes/Passes.h.inc"

namespace {

struct SpecializeBackwardPass
    : impl::SpecializeBackwardBase<SpecializeBackwardPass> {
  using Base::Base;

  void runOnOperation() override {
    auto backward = getOperation().lookupSymbol<FuncOp>("backward");
    if (!backward)
      return;
    DenseSet<Value> absent;
    for (CotangentOp cotangent : backward.getOps<CotangentOp>())
      if (!all &&
          !llvm::is_contained(outputs, cotangent.getIndexAttr().getInt()))
        absent.insert(cotangent);
    dropAbsentGradients(backward, std::move(absent));
    for (ReachedOp reached : llvm::to_vector(backward.getOps<ReachedOp>())) {
      reached.replaceAllUsesWith(reached.getValue());
      reached.erase();
    }
  }
};

} // namespace
} // namespace dsx
