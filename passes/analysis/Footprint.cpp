// Adds up state, saved values and temporaries by rank.

#include "passes/analysis/Footprint.h"

#include "passes/analysis/Liveness.h"

using namespace mlir;

namespace dsx {

static int64_t sumSaved(FuncOp function, ArrayRef<int64_t> hints) {
  int64_t bytes = 0;
  for (SaveOp save : function.getOps<SaveOp>())
    bytes += estimateBytes(save.getValue().getType(), hints);
  return bytes;
}

SmallVector<int64_t> listBearers(BucketOp bucket) {
  return bucket.getStages() ? bucket.getHolders() : SmallVector<int64_t>{0};
}

int64_t countResidentBytes(BucketOp bucket) {
  // The rank's own slice lies in the whole, unless that is a 16-bit copy.
  int64_t bytes = estimateBytes(bucket.getGatheredType());
  if (bucket.getGatheredType() == bucket.getWholeType())
    bytes -= estimateBytes(bucket.getType());
  return bytes;
}

int64_t countCollectedBytes(BucketOp bucket, SymbolTable &symbols) {
  return bucket.needsReduction() && bucket.isTrained(symbols)
             ? estimateBytes(bucket.getWholeType())
             : 0;
}

SmallVector<int64_t> estimateSavedBytes(PipelineOp pipeline,
                                        ArrayRef<int64_t> hints) {
  SmallVector<int64_t> bytes(pipeline.getNumStages());
  for (FuncOp function : pipeline->getBlock()->getOps<FuncOp>())
    if (std::optional<int64_t> stage = function.getNumber())
      bytes[*stage] += sumSaved(function, hints);
  return bytes;
}

SmallVector<Footprint> estimateFootprints(ModuleOp module,
                                          ArrayRef<int64_t> hints) {
  constexpr int64_t copiesIfTrained = 4;
  PipelineOp pipeline = findPipeline(module);
  SmallVector<Footprint> footprints(pipeline ? pipeline.getNumRanks() : 1);
  for (FuncOp function : module.getOps<FuncOp>()) {
    Footprint &footprint = footprints[function.getPipelineRank().value_or(0)];
    footprint.temporaries =
        std::max(footprint.temporaries, estimatePeakBytes(function, hints));
    footprint.saved += sumSaved(function, hints);
  }
  SymbolTable symbols(module);
  for (BucketOp bucket : module.getOps<BucketOp>()) {
    int64_t bytes = estimateBytes(bucket.getType()) *
                    (bucket.isTrained(symbols) ? copiesIfTrained : 1);
    bytes += bucket.getResident() ? countResidentBytes(bucket) : 0;
    bytes += bucket.getCollected() ? countCollectedBytes(bucket, symbols) : 0;
    for (int64_t rank : listBearers(bucket))
      footprints[rank].state += bytes;
  }
  return footprints;
}

} // namespace dsx
