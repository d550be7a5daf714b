// Makes a function of the forward and one of the backward.

#include "passes/Passes.h"
#include "passes/analysis/Liveness.h"
#include "passes/memory/Recompute.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_SPLITPHASES
#include "passes/Passes.h.inc"

namespace {

/// A token cannot be saved, so each phase must await what it starts.
LogicalResult checkSplittable(FuncOp step, Block::iterator backward) {
  for (Operation &op : llvm::make_range(backward, step.getBody()->end()))
    for (Value operand : op.getOperands())
      if (!isa<TensorType>(operand.getType()) &&
          operand.getDefiningOp()->isBeforeInBlock(&*backward))
        return op.emitOpError("needs a ")
               << describe(operand.getType())
               << " from the forward, which cannot be saved";
  return success();
}

struct SplitPhasesPass : impl::SplitPhasesBase<SplitPhasesPass> {
  using Base::Base;

  void runOnOperation() override {
    RecomputeOptions options{level, checkpoints, rates, llvm::to_vector(hints),
                             resends};
    for (FuncOp step : llvm::to_vector(getOperation().getOps<FuncOp>())) {
      if (step.getKind() != "step")
        continue;
      Block::iterator start = findBackward(step);
      if (failed(checkSplittable(step, start)))
        return signalPassFailure();
      DenseSet<Operation *> backward;
      for (Operation &op : llvm::make_range(start, step.getBody()->end()))
        backward.insert(&op);
      if (!backward.empty())
        splitOff(step, backward, "backward", options);
      step.setSymName(step.nameSibling("forward"));
      eraseDeadOps(step);
    }
  }
};

} // namespace
} // namespace dsx
