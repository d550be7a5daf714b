// Spares a step its casts of master weights, for 2 bytes a parameter.

#include "dialect/Builder.h"
#include "passes/Passes.h"
#include "passes/analysis/Liveness.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_NARROWWEIGHTS
#include "passes/Passes.h.inc"

namespace {

struct NarrowWeightsPass : impl::NarrowWeightsBase<NarrowWeightsPass> {
  using Base::Base;

  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    for (BucketOp bucket : getOperation().getOps<BucketOp>())
      if (!bucket.getFixed())
        bucket.setNarrowed(
            bucket.canNarrow(symbols) &&
            (all || bucket.getResident() || bucket.getNarrowed()));
    for (FuncOp function : getOperation().getOps<FuncOp>()) {
      for (CastOp cast : function.getOps<CastOp>()) {
        auto read = cast.getInput().getDefiningOp<ReadOp>();
        if (!read ||
            !symbols.lookup<BucketOp>(read.getTarget()).getNarrowed() ||
            cast.getType() != getComputeType(cast, read.getType()))
          continue;
        Builder builder(cast);
        cast->replaceAllUsesWith(
            ReadOp::create(builder, cast.getType(), read.getTarget()));
      }
      eraseDeadOps(function);
    }
  }
};

} // namespace
} // namespace dsx
