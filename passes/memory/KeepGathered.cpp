// Spends a memory budget on keeping whole gradients and gathered weights.

#include "dialect/Builder.h"
#include "passes/Passes.h"
#include "passes/analysis/Footprint.h"
#include "passes/analysis/Liveness.h"
#include "passes/analysis/WeightGathers.h"
#include "passes/pipeline/Tables.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_KEEPGATHERED
#include "passes/Passes.h.inc"

namespace {

std::string inMebibytes(int64_t bytes) {
  // Rounded up, so that the figure given as enough is enough.
  return llvm::formatv("{0:F2}MiB",
                       std::ceil(static_cast<double>(bytes) * 100 / (1 << 20)) /
                           100);
}

/// A rank of a pipeline holds several micro-batches, as its table says.
LogicalResult countInFlight(PipelineOp pipeline, int64_t microBatches,
                            ArrayRef<int64_t> hints,
                            MutableArrayRef<Footprint> footprints) {
  std::optional<ScheduleKind> kind = getScheduleKind(pipeline);
  if (!kind)
    return failure();
  std::vector<StageCosts> costs;
  for (int64_t bytes : estimateSavedBytes(pipeline, hints))
    costs.emplace_back().savedBytes = bytes;
  Schedule schedule =
      makeSchedule(*kind, pipeline.getNumRanks(),
                   chooseMicroBatches(pipeline, microBatches), costs);
  for (auto [footprint, usage] :
       llvm::zip(footprints, simulate(schedule, costs).ranks))
    footprint.saved = usage.peakBytes;
  return success();
}

LogicalResult refuseBudget(ModuleOp module, int64_t budget,
                           const Footprint &footprint) {
  return emitError(UnknownLoc::get(module.getContext()))
         << "memory_budget is " << inMebibytes(budget)
         << ", but a rank needs about " << inMebibytes(footprint.total())
         << ": " << inMebibytes(footprint.state)
         << " of weights, gradients and optimizer state, "
         << inMebibytes(footprint.saved) << " saved for the backward and "
         << inMebibytes(footprint.temporaries)
         << " of temporaries; raise the budget, add ranks or use smaller "
            "batches";
}

LogicalResult spend(ModuleOp module, int64_t budget, int64_t microBatches,
                    ArrayRef<int64_t> hints) {
  auto buckets = llvm::to_vector(module.getOps<BucketOp>());
  if (buckets.empty() || buckets.front().getFixed())
    return success();
  // Stages that share a bucket have to add up its gradients in any case.
  auto optional = llvm::filter_to_vector(buckets, [](BucketOp bucket) {
    return bucket.getCollected() && bucket.getStagesAttr().size() == 1;
  });
  for (BucketOp bucket : optional)
    bucket.setCollected(false);
  SmallVector<Footprint> footprints = estimateFootprints(module, hints);
  if (PipelineOp pipeline = findPipeline(module))
    if (failed(countInFlight(pipeline, microBatches, hints, footprints)))
      return failure();
  const Footprint &largest =
      *std::ranges::max_element(footprints, {}, &Footprint::total);
  if (largest.total() > budget)
    return refuseBudget(module, budget, largest);

  auto afford = [&](BucketOp bucket, int64_t bytes) {
    SmallVector<int64_t> ranks = listBearers(bucket);
    if (llvm::any_of(ranks, [&](int64_t rank) {
          return footprints[rank].total() + bytes > budget;
        }))
      return false;
    for (int64_t rank : ranks)
      footprints[rank].state += bytes;
    return true;
  };
  // Gradients first: a reduction moves as much as a gather, and adds too.
  SymbolTable symbols(module);
  for (BucketOp bucket : optional)
    bucket.setCollected(afford(bucket, countCollectedBytes(bucket, symbols)));
  // The last buckets first: the backward needs them at once, with no
  // computation to hide their gathers under.
  for (BucketOp bucket : llvm::reverse(buckets))
    if (bucket.getSplitAxis() && !bucket.getResident())
      bucket.setResident(afford(bucket, countResidentBytes(bucket)));
  return success();
}

/// `fresh` collects the buckets that the forward refreshes. A custom backward
/// may need others, which it then refreshes itself.
void useResident(FuncOp function, SymbolTable &symbols,
                 DenseSet<StringRef> &fresh) {
  if (function.getKind() == "forward")
    fresh.clear();
  for (WaitOp wait : llvm::to_vector(function.getOps<WaitOp>())) {
    auto gather = wait.getToken().getDefiningOp<AllGatherOp>();
    ReadOp read = findGatheredRead(gather);
    if (!read || !symbols.lookup<BucketOp>(read.getTarget()).getResident())
      continue;
    Builder builder(gather);
    if (function.getKind() == "forward")
      fresh.insert(read.getTarget());
    if (function.getKind() == "backward" && fresh.contains(read.getTarget()))
      wait->replaceAllUsesWith(
          ReadOp::create(builder, wait.getType(), read.getTarget()));
    else
      gather->replaceAllUsesWith(
          RefreshOp::create(builder, gather.getType(), read.getTarget(),
                            gather.getAxis(), /*codec=*/nullptr));
  }
  eraseDeadOps(function);
}

struct KeepGatheredPass : impl::KeepGatheredBase<KeepGatheredPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (budget > 0 &&
        failed(spend(module, budget, microBatches, llvm::to_vector(hints))))
      return signalPassFailure();
    SymbolTable symbols(module);
    DenseSet<StringRef> fresh;
    for (FuncOp function : module.getOps<FuncOp>())
      useResident(function, symbols, fresh);
  }
};

} // namespace
} // namespace dsx
