// Adds up state, saved values and temporaries by rank.

#include "passes/analysis/Footprint.h"

#include "passes/analysis/Liveness.h"
#include "runtime/program/MemoryUsage.h"

using namespace mlir;

namespace dsx {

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

int64_t countAccumulatedBytes(BucketOp bucket, SymbolTable &symbols) {
  return bucket.needsReduction() && bucket.isTrained(symbols)
             ? estimateBytes(bucket.getWholeType())
             : 0;
}

SmallVector<int64_t> estimateSavedBytes(PipelineOp pipeline,
                                        ArrayRef<int64_t> hints) {
  SmallVector<int64_t> bytes(pipeline.getNumStages());
  for (FuncOp function : pipeline->getBlock()->getOps<FuncOp>())
    if (std::optional<int64_t> stage = function.getNumber())
      for (SaveOp save : function.getOps<SaveOp>())
        bytes[*stage] += estimateBytes(save.getValue().getType(), hints);
  return bytes;
}

SmallVector<int64_t> estimateOtherBytes(PipelineOp pipeline,
                                        ArrayRef<int64_t> hints) {
  auto module = pipeline->getParentOfType<ModuleOp>();
  SmallVector<int64_t> ranks(pipeline.getNumRanks());
  for (FuncOp function : module.getOps<FuncOp>()) {
    int64_t &own = ranks[function.getPipelineRank().value_or(0)];
    own = std::max(own, estimatePeakBytes(function, hints));
  }
  SymbolTable symbols(module);
  for (BucketOp bucket : module.getOps<BucketOp>()) {
    int64_t bytes = estimateBytes(bucket.getType()) *
                    (bucket.isTrained(symbols) ? 2 + kOptimizerMoments : 1);
    bytes += bucket.getResident() ? countResidentBytes(bucket) : 0;
    bytes +=
        bucket.getAccumulated() ? countAccumulatedBytes(bucket, symbols) : 0;
    for (int64_t rank : listBearers(bucket))
      ranks[rank] += bytes;
  }
  return ranks;
}

} // namespace dsx
