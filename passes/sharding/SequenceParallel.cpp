// Gives each rank a piece of every sequence.

#include "passes/Passes.h"
#include "passes/Remarks.h"
#include "passes/sharding/MeshPartition.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_SEQUENCEPARALLEL
#include "passes/Passes.h.inc"

namespace {

struct SequenceParallelPass : impl::SequenceParallelBase<SequenceParallelPass> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(splitStep(getOperation(), sequenceAxis, ranks,
                         std::bind_front(&SequenceParallelPass::split, this))))
      signalPassFailure();
  }

  LogicalResult split(FuncOp step, MeshAxis axis) {
    ModuleOp module = getOperation();
    Propagation plan(step, /*splitsWeights=*/false);
    seedPins(step, axis, plan);
    splitSequences(step, axis, ring, plan);
    if (plan.shardings.empty() && !hasFixedLayout(module))
      return emitError(UnknownLoc::get(&getContext()))
             << "sp=" << axis.size
             << " finds nothing to split: dsx knows a sequence by the "
                "attention or the scan over it, and this model has none. Drop "
                "sp, and give "
                "the ranks batches of their own";
    if (auto matmuls = listScoreMatmuls(step, plan); !matmuls.empty())
      addRemark(module, "attention is written out as matmuls, so each rank "
                        "gathers all keys and values for its queries: " +
                            describe(matmuls.front().getLoc()));
    auto leavesRing = [&](AttentionOp op) {
      return ring &&
             plan.shardings.lookup(op).spread == OpSharding::Spread::Ulysses;
    };
    auto attentions = step.getOps<AttentionOp>();
    if (auto found = llvm::find_if(attentions, leavesRing);
        found != attentions.end())
      addRemark(module,
                Twine((*found).getBlindAverages()
                          ? "attention lets padding average over all keys"
                          : "causal attention may have more or fewer keys than "
                            "queries") +
                    ", so it runs as in Ulysses, not in a ring: " +
                    describe((*found).getLoc()));
    partitionOverMesh(step, axis, plan);
    return success();
  }
};

} // namespace
} // namespace dsx
