// Judges each plan by compiling a copy of the module with it, so the figures
// are those of the real buffers, whatever later passes add.

#include "passes/memory/MemoryPlan.h"

#include "options/Effects.h"
#include "passes/analysis/Liveness.h"
#include "passes/memory/Recompute.h"
#include "runtime/program/Units.h"

using namespace mlir;

namespace dsx {
namespace {

/// Rounded up, so that a figure that is given as enough is enough.
std::string formatNeed(int64_t bytes) {
  return formatBytes(static_cast<double>(bytes), Rounding::Up);
}

const MemoryUsage &findLargest(const std::vector<MemoryUsage> &usages) {
  return *std::ranges::max_element(usages, {}, &MemoryUsage::total);
}

/// The ranks of a pipeline that hold a bucket, or just rank 0 without one.
SmallVector<int64_t> listHolders(BucketOp bucket) {
  return bucket.getStages() ? bucket.getHolders() : SmallVector<int64_t>{0};
}

/// What it adds to the state for a bucket to be `resident`.
int64_t countResidentBytes(BucketOp bucket) {
  // The rank's own slice lies in the whole, unless that is a 16-bit copy.
  int64_t bytes = estimateBytes(bucket.getGatheredType());
  if (bucket.getGatheredType() == bucket.getWholeType())
    bytes -= estimateBytes(bucket.getType());
  return bytes;
}

/// The same for `accumulated`.
int64_t countAccumulatedBytes(BucketOp bucket, SymbolTable &symbols) {
  return bucket.needsReduction() && bucket.isTrained(symbols)
             ? estimateBytes(bucket.getWholeType())
             : 0;
}

class Planner {
public:
  Planner(ModuleOp module, const proto::Options &options,
          const Measure &measure, TryPlan tryPlan)
      : module(module), options(options), measure(measure),
        budget(parseByteSize(options.memory_budget()).value_or(0)),
        tryPlan(tryPlan), symbols(module),
        buckets(llvm::to_vector(module.getOps<BucketOp>())),
        isFirst(!buckets.empty() && !buckets.front().getFixed()) {}

  /// Gives the buckets the turns of the plan that needs weights earliest and
  /// has gradients latest. Any other can follow those, so ranks may plan apart.
  LogicalResult fixTurns() {
    if (llvm::none_of(buckets, [](BucketOp bucket) {
          return bucket.getSplitAxis() && !bucket.getResident();
        }))
      return success();
    OwningOpRef<ModuleOp> copy = module.clone();
    for (BucketOp bucket : copy->getOps<BucketOp>())
      bucket.setFixed(false);
    MemoryPlan utmost;
    utmost.level =
        options.recompute() == "none" ? 0 : RecomputeOptions::everything;
    utmost.chunkRows = 1;
    if (failed(tryPlan(*copy, utmost, /*toEnd=*/false)))
      return failure();
    for (auto [bucket, tried] : llvm::zip(buckets, copy->getOps<BucketOp>()))
      bucket.setTurnsAttr(tried.getTurnsAttr());
    return success();
  }

  FailureOr<MemoryPlan> meetBudget(MemoryPlan plan) {
    // Stages that share a bucket have to add up its gradients in any case.
    auto optional = llvm::filter_to_vector(buckets, [&](BucketOp bucket) {
      return isFirst && options.zero() >= 2 && bucket.getAccumulated() &&
             bucket.getStagesAttr().size() == 1 &&
             countAccumulatedBytes(bucket, symbols) > 0;
    });
    for (BucketOp bucket : optional)
      bucket.setAccumulated(false);
    while (!recomputeToFit(plan))
      if (broken || !giveUpMore(plan))
        return broken ? failure() : refuse();
    if (isFirst && !awaitsTraining()) {
      spendRest(plan, optional);
      // Resident weights let a plan recompute more, and later compiles, which
      // start from those, must find the turns that this one has.
      if (failed(fixTurns()))
        return failure();
    }
    if (broken)
      return failure();
    return plan;
  }

private:
  /// Whether this only evaluates a model whose backward will need the room.
  bool awaitsTraining() {
    return llvm::any_of(
               buckets,
               [&](BucketOp bucket) { return bucket.isTrained(symbols); }) &&
           llvm::all_of(module.getOps<FuncOp>(), [](FuncOp function) {
             return function.getOps<PackOp>().empty();
           });
  }

  bool fits(const MemoryPlan &plan) {
    OwningOpRef<ModuleOp> copy = module.clone();
    std::optional<std::vector<MemoryUsage>> found;
    if (!broken && succeeded(tryPlan(*copy, plan, /*toEnd=*/true)))
      found = measure(*copy, plan.sizes, options.microbatches() > 1);
    broken = !found;
    if (!found)
      return false;
    const MemoryUsage &largest = findLargest(*found);
    if (!least || largest.total() < least->total())
      least = largest;
    if (largest.total() > budget)
      return false;
    usages = *found;
    return true;
  }

  /// Sets the lowest level that fits, if one does. `usages` are then its own.
  bool recomputeToFit(MemoryPlan &plan) {
    if (fits(plan))
      return true;
    MemoryPlan tight = plan;
    auto tryTight = [&](int64_t level, int64_t rows) {
      tight.level = level;
      tight.chunkRows = rows;
      return fits(tight);
    };
    // The backward holds a whole segment, so the highest level need not be
    // best.
    SmallVector<int64_t> tops{plan.level};
    if (options.recompute() == "auto")
      tops = {RecomputeOptions::free / 2, RecomputeOptions::free,
              RecomputeOptions::full};
    for (int64_t rows : {MemoryPlan::fastRows, int64_t{1}}) {
      int64_t low = plan.level - 1;
      for (int64_t high : tops) {
        if (!tryTight(high, rows)) {
          low = high;
          continue;
        }
        while (high - low > 1) {
          int64_t middle = (low + high) / 2;
          (tryTight(middle, rows) ? high : low) = middle;
        }
        plan.level = high;
        plan.chunkRows = rows;
        return true;
      }
    }
    return false;
  }

  /// Takes the next step that costs more time than recomputation does.
  bool giveUpMore(MemoryPlan &plan) {
    bool movesState = canOffload(options) && isFirst;
    if (movesState && !std::exchange(plan.offloadOptimizer, true))
      return true;
    if (movesState && !std::exchange(plan.offloadParameters, true))
      return true;
    if (canOffload(options) && !std::exchange(plan.offloadActivations, true))
      return true;
    bool changed = false;
    for (BucketOp bucket : buckets) {
      if (!isFirst || !bucket.getSplitAxis() || bucket.getResident() ||
          bucket.getLate())
        continue;
      bucket.setLate(true);
      changed = true;
    }
    return changed;
  }

  /// Keeps whole gradients, gathered weights and 16-bit slices with what the
  /// plan leaves.
  void spendRest(const MemoryPlan &plan, ArrayRef<BucketOp> optional) {
    std::vector<MemoryUsage> ranks = usages;
    auto afford = [&](BucketOp bucket, int64_t bytes) {
      SmallVector<int64_t> holders = listHolders(bucket);
      if (llvm::any_of(holders, [&](int64_t rank) {
            return ranks[rank].total() + bytes > budget;
          }))
        return false;
      for (int64_t rank : holders)
        ranks[rank].state += bytes;
      return true;
    };
    // Gradients first: a reduction moves as much as a gather, and adds too.
    SmallVector<std::pair<BucketOp, StringRef>> bought;
    for (BucketOp bucket : optional)
      if (afford(bucket, countAccumulatedBytes(bucket, symbols)))
        bought.emplace_back(bucket, bucket.getAccumulatedAttrName());
    // The last buckets first: the backward needs them at once, with no
    // computation to hide their gathers under.
    for (BucketOp bucket : llvm::reverse(buckets))
      if (bucket.getSplitAxis() && !bucket.getResident() &&
          !plan.offloadParameters && afford(bucket, countResidentBytes(bucket)))
        bought.emplace_back(bucket, bucket.getResidentAttrName());
    for (BucketOp bucket : buckets)
      if (bucket.canNarrow(symbols) && !bucket.getResident() &&
          !plan.offloadOptimizer && !plan.offloadParameters &&
          !llvm::is_contained(
              bought,
              std::pair(bucket, bucket.getResidentAttrName().getValue())) &&
          afford(bucket,
                 estimateBytes(getComputeType(bucket, bucket.getType()))))
        bought.emplace_back(bucket, bucket.getNarrowedAttrName());
    for (auto [bucket, name] : bought)
      bucket->setAttr(name, UnitAttr::get(module.getContext()));
    // The arena is then packed in another way, which may take more.
    for (size_t count = 1; !bought.empty() && !fits(plan); count *= 2)
      for (size_t undone = 0; undone < count && !bought.empty(); ++undone) {
        auto [bucket, name] = bought.pop_back_val();
        bucket->removeAttr(name);
      }
  }

  LogicalResult refuse() const {
    MemoryUsage memory = least.value_or(MemoryUsage());
    std::string remedies = "raise the budget, add ranks, use smaller batches";
    if (options.zero() < 3 && options.dp() > 1)
      remedies += ", use zero=3";
    if (options.recompute() == "none")
      remedies += ", drop recompute=\"none\"";
    if (!canOffload(options))
      remedies += ", give an offload_dir";
    remedies.replace(remedies.rfind(','), 1, " or");
    return emitError(UnknownLoc::get(module->getContext()))
           << "memory_budget is " << options.memory_budget()
           << ", but a rank needs at least " << formatNeed(memory.total())
           << ": " << formatNeed(memory.state)
           << " of weights, gradients and optimizer state, "
           << formatNeed(memory.saved) << " saved for the backward, "
           << formatNeed(memory.temporaries) << " of temporaries and "
           << formatNeed(memory.passing) << " of inputs and outputs; "
           << remedies;
  }

  ModuleOp module;
  const proto::Options &options;
  const Measure &measure;
  int64_t budget;
  TryPlan tryPlan;
  SymbolTable symbols;
  SmallVector<BucketOp> buckets;
  /// Whether the state is yet to be laid out.
  bool isFirst;
  /// Whether a trial has reported an error.
  bool broken = false;
  /// Those of the last plan that fitted, and the least of any.
  std::vector<MemoryUsage> usages;
  std::optional<MemoryUsage> least;
};

} // namespace

FailureOr<MemoryPlan> planMemory(ModuleOp module, const proto::Options &options,
                                 const Measure &measure, TryPlan tryPlan) {
  MemoryPlan plan;
  plan.offloadOptimizer = offloads(options, "optimizer");
  plan.offloadParameters = offloads(options, "parameters");
  plan.offloadActivations = offloads(options, "activations");
  if (!plansMemory(options))
    return plan;
  plan.sizes = getBatchSizes(options);
  if (options.recompute() == "full") {
    plan.level = RecomputeOptions::full;
    plan.chunkRows = MemoryPlan::fastRows;
  }
  Planner planner(module, options, measure, tryPlan);
  if (failed(planner.fixTurns()))
    return failure();
  if (!options.memory_plan().empty()) {
    plan.level = options.memory_plan(0);
    plan.chunkRows = options.memory_plan(1);
    plan.offloadActivations = options.memory_plan(2);
  } else if (options.has_memory_budget()) {
    std::optional<MemoryPlan> found = planner.meetBudget(plan);
    if (!found)
      return failure();
    plan = *found;
  }
  module->setAttr(
      memoryPlanAttrName,
      DenseI64ArrayAttr::get(module.getContext(), {plan.level, plan.chunkRows,
                                                   plan.offloadActivations}));
  return plan;
}

} // namespace dsx
