// Spends a memory budget on keeping gathered weights.

#include "dialect/Builder.h"
#include "passes/Passes.h"
#include "passes/analysis/Liveness.h"
#include "passes/analysis/WeightGathers.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_KEEPGATHERED
#include "passes/Passes.h.inc"

namespace {

struct Footprint {
  int64_t state = 0, saved = 0, temporaries = 0;

  int64_t total() const { return state + saved + temporaries; }
};

Footprint estimateFootprint(ModuleOp module, ArrayRef<int64_t> hints) {
  // Weights, gradients and Adam's two moments.
  constexpr int64_t copiesIfTrained = 4;
  Footprint footprint;
  DenseSet<StringRef> trained;
  for (FuncOp function : module.getOps<FuncOp>()) {
    footprint.temporaries =
        std::max(footprint.temporaries, estimatePeakBytes(function, hints));
    for (SaveOp save : function.getOps<SaveOp>())
      footprint.saved += estimateBytes(save.getValue().getType(), hints);
  }
  for (ParameterOp parameter : module.getOps<ParameterOp>())
    if (!parameter.getFrozen())
      trained.insert(parameter.getSymName());
  for (BucketOp bucket : module.getOps<BucketOp>()) {
    bool trains = llvm::any_of(
        bucket.getMembers().getAsValueRange<FlatSymbolRefAttr>(),
        [&](StringRef member) { return trained.contains(member); });
    footprint.state +=
        estimateBytes(bucket.getType()) * (trains ? copiesIfTrained : 1);
  }
  return footprint;
}

std::string inMebibytes(int64_t bytes) {
  // Rounded up, so that the figure given as enough is enough.
  return llvm::formatv("{0:F2}MiB",
                       std::ceil(static_cast<double>(bytes) * 100 / (1 << 20)) /
                           100);
}

LogicalResult chooseResident(ModuleOp module, int64_t budget,
                             ArrayRef<int64_t> hints) {
  auto buckets = llvm::to_vector(module.getOps<BucketOp>());
  if (buckets.empty() || buckets.front().getFixed())
    return success();
  Footprint footprint = estimateFootprint(module, hints);
  int64_t room = budget - footprint.total();
  if (room < 0)
    return emitError(UnknownLoc::get(module.getContext()))
           << "memory_budget is " << inMebibytes(budget)
           << ", but a rank needs about " << inMebibytes(footprint.total())
           << ": " << inMebibytes(footprint.state)
           << " of weights, gradients and optimizer state, "
           << inMebibytes(footprint.saved) << " saved for the backward and "
           << inMebibytes(footprint.temporaries)
           << " of temporaries; raise the budget, add ranks or use smaller "
              "batches";
  // The last buckets first: the backward needs them at once, with no
  // computation to hide their gathers under.
  for (BucketOp bucket : llvm::reverse(buckets)) {
    // The rank's own slice lies in the whole, unless that is a 16-bit copy.
    int64_t extra = estimateBytes(bucket.getGatheredType());
    if (bucket.getGatheredType() == bucket.getWholeType())
      extra -= estimateBytes(bucket.getType());
    if (bucket.getSplitAxis() && extra <= room) {
      bucket.setResident(true);
      room -= extra;
    }
  }
  return success();
}

/// `fresh` collects the buckets that the forward refreshes. A custom backward
/// may need others, which it then refreshes itself.
void useResident(FuncOp function, SymbolTable &symbols,
                 DenseSet<StringRef> &fresh) {
  for (WaitOp wait : llvm::to_vector(function.getOps<WaitOp>())) {
    auto gather = wait.getToken().getDefiningOp<AllGatherOp>();
    ReadOp read = findGatheredRead(gather);
    if (!read || !symbols.lookup<BucketOp>(read.getTarget()).getResident())
      continue;
    Builder builder(gather);
    if (function.getSymName() == "forward")
      fresh.insert(read.getTarget());
    if (function.getSymName() == "backward" && fresh.contains(read.getTarget()))
      wait->replaceAllUsesWith(
          ReadOp::create(builder, wait.getType(), read.getTarget()));
    else
      gather->replaceAllUsesWith(RefreshOp::create(
          builder, gather.getType(), read.getTarget(), gather.getAxis()));
  }
  eraseDeadOps(function);
}

struct KeepGatheredPass : impl::KeepGatheredBase<KeepGatheredPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (budget > 0 &&
        failed(chooseResident(module, budget, llvm::to_vector(hints))))
      return signalPassFailure();
    SymbolTable symbols(module);
    DenseSet<StringRef> fresh;
    for (FuncOp function : module.getOps<FuncOp>())
      useResident(function, symbols, fresh);
  }
};

} // namespace
} // namespace dsx
