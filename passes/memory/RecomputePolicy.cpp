// Which ops get a price does not depend on sizes, since ranks' sizes differ and
// their collectives must not. Only the prices do.

#include "passes/analysis/Costs.h"
#include "passes/analysis/Liveness.h"
#include "passes/analysis/WeightGathers.h"
#include "passes/memory/Checkpoints.h"
#include "passes/memory/Recompute.h"

#include <cmath>

using namespace mlir;

namespace dsx {
namespace {

bool isMatmul(Operation *op) {
  return isa<MatmulOp, GroupedMatmulOp, AtenOp>(op);
}

bool isCheap(Operation *op) {
  if (auto wait = dyn_cast<WaitOp>(op))
    return wait.getToken().getDefiningOp<AllGatherOp>() != nullptr;
  // Otherwise a rank would save the other ranks' pieces too.
  if (auto move = dyn_cast<ReshardOp>(op))
    return move.getFromAttr() && !move.getToAttr();
  return op->hasTrait<trait::Elementwise>() || op->hasTrait<trait::View>() ||
         op->hasTrait<trait::Generator>() ||
         isa<LiteralOp, WeightOp, ReadOp, AllGatherOp, RotateOp, DispatchOp,
             CombineOp, DequantizeOp, CausalConvOp>(op);
}

/// A choice, such as that of experts, is not made twice: rounding could sway
/// it.
bool isRepeatable(Operation *op) {
  if (auto move = dyn_cast<ReshardOp>(op))
    return sharesBatch(move.getAxis());
  return isa<MatmulOp, GroupedMatmulOp, AttentionOp, ScanOp, AtenOp, ReduceOp,
             ConcatOp>(op) &&
         isMemoryEffectFree(op) &&
         llvm::all_of(op->getResults(), [](Value result) {
           return !isa<IntegerType>(elementOf(result));
         });
}

bool uses(Operation *op, const DenseSet<Operation *> &producers) {
  return llvm::any_of(op->getOperands(), [&](Value operand) {
    return producers.contains(operand.getDefiningOp());
  });
}

/// Whether the result of a matmul is larger than its rows, for a long batch.
bool widens(Operation *op) {
  const SmallVector<int64_t> longBatch(8, 4096);
  return isa<MatmulOp>(op) &&
         estimate(shapeOf(op->getResult(0)).back(), longBatch) >
             estimate(shapeOf(op->getOperand(0)).back(), longBatch);
}

/// The ops at which chains of recomputation end. Without them the backward
/// would start by making the values of all layers at once.
class Barriers {
public:
  Barriers(ArrayRef<Operation *> ops, const RecomputeOptions &options) {
    int deepest = 0;
    for (Operation *op : ops)
      deepest =
          std::max(deepest, depths[op] = follow(depths, op) + isMatmul(op));
    // Segments of this length keep the least alive in a plain stack of layers.
    longest = std::max(2, static_cast<int>(std::ceil(std::sqrt(deepest))));
    for (Operation *op : ops) {
      Attribute region =
          options.checkpoints ? findCheckpoint(op->getLoc()) : nullptr;
      if (region ? leaves(op, region, ops.back())
                 : endsChain(op, options.level >= RecomputeOptions::full))
        barriers.insert(op);
    }
  }

  bool contains(Operation *op) const { return barriers.contains(op); }

private:
  using Counts = DenseMap<Operation *, int>;

  static int follow(const Counts &counts, Operation *op) {
    int most = 0;
    for (Value operand : op->getOperands())
      most = std::max(most, counts.lookup(operand.getDefiningOp()));
    return most;
  }

  /// Further results are statistics, such as those that a batch norm stores.
  bool leaves(Operation *op, Attribute region, Operation *last) const {
    return depths.lookup(op) > 0 && op->getNumResults() > 0 &&
           llvm::any_of(op->getResult(0).getUsers(), [&](Operation *user) {
             return !last->isBeforeInBlock(user) &&
                    findCheckpoint(user->getLoc()) != region;
           });
  }

  bool closesSkipConnection(Operation *op) const {
    auto sum = dyn_cast<AddOp>(op);
    return sum && shapeOf(sum.getLhs()) == shapeOf(sum.getRhs()) &&
           depths.lookup(sum.getLhs().getDefiningOp()) !=
               depths.lookup(sum.getRhs().getDefiningOp());
  }

  bool endsChain(Operation *op, bool passesSums) {
    int passed = follow(sums, op);
    if (closesSkipConnection(op)) {
      bool passes = passesSums && passed == 0;
      sums[op] = passes;
      return !passes;
    }
    int chain = follow(chains, op) + isMatmul(op);
    if (chain > longest && isMatmul(op) && !widens(op))
      return true;
    chains[op] = chain;
    sums[op] = passed;
    return false;
  }

  /// The most matmuls on a path to each op: from the start, and since the last
  /// barrier or residual sum. Then the residual sums since the last barrier.
  Counts depths, chains, sums;
  int longest = 0;
  DenseSet<Operation *> barriers;
};

/// Were a bucket gathered only to compute something again, the plan would
/// decide which ones the backward gathers.
class Gathers {
public:
  Gathers(FuncOp step, ArrayRef<Operation *> ops,
          const DenseSet<Operation *> &later,
          const DenseSet<uint64_t> &overwritten) {
    auto isOfWeights = [&](Value value) {
      return ofWeights.contains(value.getDefiningOp());
    };
    for (Operation *op : ops) {
      // Such as the scales or the mask of a weight.
      auto buffer = dyn_cast<InputOp>(op);
      if (buffer
              ? buffer.getShared() && !overwritten.contains(buffer.getIndex())
              : isCheap(op) && llvm::all_of(op->getOperands(), isOfWeights))
        ofWeights.insert(op);
    }
    DenseSet<Operation *> needed;
    for (Operation &op : llvm::reverse(*step.getBody()))
      if (later.contains(&op) || needed.contains(&op))
        for (Value operand :
             llvm::make_filter_range(op.getOperands(), isOfWeights))
          needed.insert(operand.getDefiningOp());
    SymbolTable symbols(step->getParentOp());
    for (Operation *op : ops) {
      if (!ofWeights.contains(op))
        continue;
      if (isa<AllGatherOp>(op) || usesAny(op))
        gathered.insert(op);
      ReadOp read = findGatheredRead(op);
      bool resident =
          read && symbols.lookup<BucketOp>(read.getTarget()).getResident();
      if ((isa<AllGatherOp>(op) && !needed.contains(op) && !resident) ||
          usesExtra(op))
        extra.insert(op);
    }
  }

  /// Whether it follows cheaply from weights, buffers and constants alone.
  bool isOfWeights(Operation *op) const { return ofWeights.contains(op); }
  bool usesAny(Operation *op) const { return uses(op, gathered); }
  /// Whether it needs a gather that the backward has no other use for.
  bool usesExtra(Operation *op) const { return uses(op, extra); }

private:
  DenseSet<Operation *> ofWeights, gathered, extra;
};

/// The ops from a token's way to its experts up to its weighting back home. All
/// ranks must send the same in the same order, whatever their graphs, sizes and
/// checkpoints. So none of these is saved, and nothing else is recomputed from
/// them: the backward's own needs alone decide what is sent again, and where.
class Visits {
public:
  Visits() = default;
  explicit Visits(ArrayRef<Operation *> ops) {
    for (Operation *op : ops) {
      bool wasAway = uses(op, away);
      if (isa<MigrateOp>(op))
        (wasAway ? back : away).insert(op);
      else if (wasAway)
        away.insert(op);
      else if (uses(op, back) && (op->hasTrait<trait::View>() ||
                                  isa<CombineOp, CastOp, MulOp>(op)))
        back.insert(op);
    }
  }

  bool contains(Operation *op) const {
    return away.contains(op) || back.contains(op);
  }
  bool precede(Operation *op) const { return uses(op, back); }

private:
  DenseSet<Operation *> away, back;
};

bool givesLogits(Operation *op) {
  return llvm::any_of(op->getUsers(), [](Operation *user) {
    return isa<CrossEntropyOp>(user) ||
           (isa<CastOp, ReshapeOp>(user) && givesLogits(user));
  });
}

/// Turns times into bytes. The levels span the rates at which no matmul is
/// worth its bytes and at which all are.
void priceByTime(ArrayRef<Operation *> ops, const RecomputeOptions &options,
                 Prices &prices) {
  CostModel costs(options.rates, options.hints);
  double lowest = INFINITY, highest = 0;
  SmallVector<double> times;
  for (Operation *op : ops) {
    Value result = op->getResult(0);
    times.push_back(static_cast<double>(
        isa<ReshardOp>(op) ? costs.getSendTime(result) : costs.getTime(op)));
    if (!isHeavy(op))
      continue;
    double rate =
        static_cast<double>(estimateBytes(typeOf(result), options.hints) + 1) /
        times.back();
    lowest = std::min(lowest, rate / 8);
    highest = std::max(highest, rate * 4);
  }
  double progress = static_cast<double>(options.level) / RecomputeOptions::free;
  double rate = progress < 1 && highest > 0
                    ? highest * std::pow(lowest / highest, progress)
                    : 0;
  for (auto [index, op] : llvm::enumerate(ops)) {
    // Equal layers then go one by one, the first ones first.
    double slope =
        1 + 0.5 * static_cast<double>(index) / static_cast<double>(ops.size());
    // Logits in chunks take their gradient with them.
    double price = times[index] * rate * slope / (givesLogits(op) ? 2 : 1);
    prices[op] = std::llround(std::min(price, 0x1p46));
  }
}

} // namespace

RecomputePolicy chooseRecomputePolicy(FuncOp step,
                                      const DenseSet<Operation *> &later,
                                      const RecomputeOptions &options) {
  auto ops = llvm::filter_to_vector(
      llvm::make_pointer_range(*step.getBody()),
      [&](Operation *op) { return !later.contains(op); });
  DenseSet<uint64_t> overwritten;
  for (AssignOp assign : step.getOps<AssignOp>())
    overwritten.insert(assign.getIndex());
  Barriers barriers(ops, options);
  Gathers gathers(step, ops, later, overwritten);
  Visits visits;
  if (options.resends && options.level >= RecomputeOptions::free)
    visits = Visits(ops);
  RecomputePolicy policy;
  Prices &prices = policy.prices;
  SmallVector<Operation *> costly;
  for (Operation *op : ops) {
    auto input = dyn_cast<InputOp>(op);
    bool isGiven = input ? !overwritten.contains(input.getIndex())
                         : isa<SavedOp, CotangentOp, LossScaleOp>(op);
    bool asked = options.checkpoints && findCheckpoint(op->getLoc());
    bool eager = asked || options.level > 0;
    if (isGiven || gathers.isOfWeights(op)) {
      prices[op] = 0;
    } else if (eager ? gathers.usesExtra(op) : gathers.usesAny(op)) {
      continue;
    } else if (visits.contains(op)) {
      if (isCheap(op) || isRepeatable(op) || isa<MigrateOp>(op)) {
        prices[op] = 0;
        policy.unsaved.insert(op);
      }
    } else if (!barriers.contains(op) && !visits.precede(op)) {
      if (isCheap(op) || (asked && isRepeatable(op)))
        prices[op] = 0;
      else if (eager && isRepeatable(op) && op->getNumResults() > 0)
        costly.push_back(op);
    }
  }
  priceByTime(costly, options, prices);
  // A view has no memory of its own to save, nor has a dsx.combine once it is
  // fused.
  for (Operation *op : llvm::make_first_range(prices))
    if (op->hasTrait<trait::View>() || isa<CombineOp>(op) ||
        options.level == RecomputeOptions::everything)
      policy.unsaved.insert(op);
  return policy;
}

} // namespace dsx
