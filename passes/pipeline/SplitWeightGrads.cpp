// Leaves in each backward only what the stage before waits for.

#include "passes/Passes.h"
#include "passes/analysis/Costs.h"
#include "passes/analysis/Liveness.h"
#include "passes/analysis/WeightGathers.h"
#include "passes/memory/Recompute.h"
#include "passes/pipeline/ScheduleOps.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_SPLITWEIGHTGRADS
#include "passes/Passes.h.inc"

namespace {

/// The heavy ops that no message needs, and all that follows from them. Light
/// ones stay, since their results are smaller than what they read.
DenseSet<Operation *> findDeferrable(FuncOp backward) {
  DenseSet<Operation *> awaited, later;
  for (Operation &op : llvm::reverse(*backward.getBody()))
    if (isa<SendOp, InputGradOp>(op) || awaited.contains(&op))
      for (Value operand : op.getOperands())
        awaited.insert(operand.getDefiningOp());
  for (Operation &op : *backward.getBody())
    if ((isHeavy(&op) && !awaited.contains(&op)) || later.contains(&op)) {
      later.insert(&op);
      later.insert_range(op.getUsers());
    }
  return later;
}

bool awaitsWeights(Operation *op) {
  auto wait = dyn_cast<WaitOp>(op);
  return wait && findGatheredRead(wait.getToken().getDefiningOp());
}

struct SplitWeightGradsPass : impl::SplitWeightGradsBase<SplitWeightGradsPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    PipelineOp pipeline = findPipeline(module);
    if (!pipeline)
      return;
    std::optional<ScheduleKind> kind = getScheduleKind(pipeline);
    if (!kind)
      return signalPassFailure();
    for (FuncOp backward : llvm::to_vector(module.getOps<FuncOp>())) {
      if (!splitsBackward(*kind) || backward.getKind() != "backward")
        continue;
      DenseSet<Operation *> later = findDeferrable(backward);
      if (later.empty())
        continue;
      size_t slots = 0;
      if (auto forward =
              module.lookupSymbol<FuncOp>(backward.nameSibling("forward")))
        for (SaveOp save : forward.getOps<SaveOp>())
          slots = std::max<size_t>(slots, save.getIndex() + 1);
      // Gathers keep the order that the ranks have agreed on.
      splitOff(backward, later, "weight_grad", {}, slots, awaitsWeights);
      eraseDeadOps(backward);
    }
  }
};

} // namespace
} // namespace dsx
