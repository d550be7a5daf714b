// Groups ops into fusions, in one walk over each function.
//
// A group is open until an op outside it uses one of its values. Open groups
// have no such users yet, so they can be merged and moved down to their last op
// without making a cycle. Afterwards, a group may move up into one that feeds
// it, or recompute what it would read from one.

#include "dialect/Builder.h"
#include "passes/Passes.h"
#include "passes/analysis/Liveness.h"
#include "passes/analysis/Order.h"

#include "mlir/IR/IRMapping.h"

#include <deque>

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_FUSE
#include "passes/Passes.h.inc"

namespace {

/// Bounds the size of a kernel and the time to compile it.
constexpr size_t maxGroupOps = 128;

struct Group {
  /// Each comes after those that it uses, and the last is last in the function.
  SmallVector<Operation *> ops;
  Domain domain;
  bool open = true;
};

bool isGenerator(Operation *op) { return op->hasTrait<trait::Generator>(); }

bool isCostly(Operation *op) {
  return isa<ExpOp, LogOp, SqrtOp, RsqrtOp, SigmoidOp, TanhOp, ErfOp, SinOp,
             CosOp, PowOp>(op);
}

/// Whether `value` can be read later than it is now. State may have changed by
/// then, and gathered weights should not be held.
bool canWait(Value value) {
  Operation *op = value.getDefiningOp();
  if (isa<BroadcastOp, ReshapeOp, SliceOp, TransposeOp>(op))
    return canWait(op->getOperand(0));
  return isFusible(op) || isa<SavedOp, CotangentOp, MatmulOp, GroupedMatmulOp,
                              AttentionOp, AttentionGradOp, ScanOp, ScanGradOp,
                              EmbeddingOp, ConcatOp, AtenOp>(op);
}

/// One kernel for a running sum of library calls' results, such as fp8 matmuls
/// that cannot add by themselves, would hold all of them at once.
bool addsCallResult(Operation *op) {
  return isa<AddOp>(op) && elementOf(op->getResult(0)).isF32() &&
         llvm::any_of(op->getOperands(), [&](Value operand) {
           return operand.getDefiningOp<AtenOp>() &&
                  shapeOf(operand) == shapeOf(op->getResult(0));
         });
}

class Grouping {
public:
  explicit Grouping(FuncOp function) : order(*function.getBody()) {
    for (Operation &op : *function.getBody()) {
      // Saving only says where a value is stored, so it can wait for the group.
      if (isGenerator(&op) || isa<SaveOp>(op))
        continue;
      Group *own = nullptr;
      if (isFusible(&op)) {
        own = &groups.emplace_back(Group{{&op}, Domain::of(&op)});
        groupOf[&op] = own;
      }
      if (isa<ConcatOp>(op))
        mergePieces(op.getOperands());
      // These are whole only once their kernel has ended.
      for (Value operand : op.getOperands())
        if (auto sums = operand.getDefiningOp<PartialSumsOp>())
          groupOf.at(sums)->open = false;
      for (Value operand : op.getOperands()) {
        Group *producer = groupOf.lookup(operand.getDefiningOp());
        if (producer && producer != own && !(own && merge(*producer, *own)))
          producer->open = false;
      }
    }
    for (Group &group : groups)
      hoist(group);
    for (Group &group : groups)
      for (Group *producer : listProducers(group))
        repeat(*producer, group);
  }

  /// Merged groups are left without ops.
  std::deque<Group> groups;

private:
  /// Moves the ops of `producer` to `consumer`, if one kernel serves both well.
  bool merge(Group &producer, Group &consumer) {
    std::optional<Domain> domain = producer.domain.join(consumer.domain);
    if (!producer.open || !domain ||
        producer.ops.size() + consumer.ops.size() > maxGroupOps ||
        (addsCallResult(producer.ops.back()) &&
         addsCallResult(consumer.ops.back())))
      return false;
    // A reduction to one number runs on one thread; keep other work out of it.
    if (!domain->reduced.empty() && domain->canStore({}) &&
        typeOf(consumer.ops.back()->getResult(0)).getNumElements() != 1)
      return false;
    auto isInside = [&](Operation *user) {
      Group *group = groupOf.lookup(user);
      return group == &producer || group == &consumer;
    };
    // A value smaller than the domain is recomputed for each repeat.
    int64_t columns = 0;
    for (Operation *op : llvm::concat<Operation *>(producer.ops, consumer.ops))
      if (auto sums = dyn_cast<PartialSumsOp>(op))
        columns += sums.getColumns();
      else if (!domain->canStore(shapeOf(op->getResult(0))) &&
               (isCostly(op) || !llvm::all_of(op->getUsers(), isInside)))
        return false;
    if (columns > PartialSumsOp::mostColumns)
      return false;

    for (Operation *op : producer.ops)
      groupOf[op] = &consumer;
    consumer.ops.insert(consumer.ops.begin(), producer.ops.begin(),
                        producer.ops.end());
    consumer.domain = *domain;
    producer.ops.clear();
    return true;
  }

  /// The pieces of a concatenation tend to read the same tensors.
  void mergePieces(ValueRange pieces) {
    Group *kept = nullptr;
    for (Value piece : pieces) {
      Group *next = groupOf.lookup(piece.getDefiningOp());
      if (!next || next == kept || !next->open || !next->domain.reduced.empty())
        continue;
      if (kept && next->ops.back()->isBeforeInBlock(kept->ops.back()))
        std::swap(kept, next);
      if (kept && kept->domain.shape == next->domain.shape)
        merge(*kept, *next);
      kept = next;
    }
  }

  /// Where a value will be defined, once groups are fusions.
  Operation *findPlace(Value value) const {
    Group *group = groupOf.lookup(value.getDefiningOp());
    return group ? group->ops.back() : value.getDefiningOp();
  }

  /// Whether `value` can be had before `place`, once the ops added to `movers`,
  /// which cost nothing, have moved there in their order.
  bool reach(Value value, Operation *place,
             llvm::SetVector<Operation *> &movers) const {
    Operation *op = findPlace(value);
    if (order.comesBefore(op, place) || movers.contains(op))
      return true;
    if (!(isGenerator(op) || op->hasTrait<trait::View>() || isa<SavedOp>(op)) ||
        !llvm::all_of(op->getOperands(), [&](Value operand) {
          return reach(operand, place, movers);
        }))
      return false;
    movers.insert(op);
    return true;
  }

  /// The bytes that one kernel for all of `parts` would store.
  int64_t countStored(ArrayRef<const Group *> parts) const {
    auto isInside = [&](Operation *user) {
      return llvm::is_contained(parts, groupOf.lookup(user));
    };
    int64_t bytes = 0;
    for (const Group *part : parts)
      for (Operation *op : part->ops)
        if (!llvm::all_of(op->getUsers(), isInside))
          bytes += estimateBytes(typeOf(op->getResult(0)));
    return bytes;
  }

  /// Moves `consumer` up into the last group that feeds it, if it needs nothing
  /// from in between and no more memory is then held. So the gradients of both
  /// factors of a product come from one kernel, though matmuls part them.
  void hoist(Group &consumer) {
    Group *producer = nullptr;
    for (Group *from : listProducers(consumer))
      if (!producer ||
          order.comesBefore(producer->ops.back(), from->ops.back()))
        producer = from;
    auto hasNoPartials = [&](Operation *op) {
      return !isa<PartialSumsOp>(op) &&
             llvm::none_of(op->getOperands(), [](Value operand) {
               return operand.getDefiningOp<PartialSumsOp>();
             });
    };
    if (!producer || producer->domain.shape != consumer.domain.shape ||
        producer->domain.reduced != consumer.domain.reduced ||
        !llvm::all_of(consumer.ops, hasNoPartials) ||
        producer->ops.size() + consumer.ops.size() > maxGroupOps ||
        countStored({producer, &consumer}) > countStored({producer}))
      return;
    Operation *last = producer->ops.back();
    llvm::SetVector<Operation *> movers;
    for (Value input : listInputs(consumer))
      if (findPlace(input) != last && !reach(input, last, movers))
        return;
    for (Operation *op : movers)
      order.moveBefore(op, last);
    for (Operation *op : consumer.ops) {
      order.moveAfter(op, producer->ops.back());
      producer->ops.push_back(op);
      groupOf[op] = producer;
    }
    consumer.ops.clear();
  }

  llvm::SetVector<Value> listInputs(const Group &group) const {
    llvm::SetVector<Value> inputs;
    for (Operation *op : group.ops)
      for (Value operand : op->getOperands())
        if (groupOf.lookup(operand.getDefiningOp()) != &group)
          inputs.insert(operand);
    return inputs;
  }

  llvm::SetVector<Group *> listProducers(const Group &consumer) const {
    llvm::SetVector<Group *> producers;
    for (Value input : listInputs(consumer))
      if (Group *producer = groupOf.lookup(input.getDefiningOp()))
        producers.insert(producer);
    return producers;
  }

  /// Lets `consumer` compute what it reads from `producer`, if that reads no
  /// more bytes. So a tensor is not stored in f32 beside its 16 bits.
  void repeat(Group &producer, Group &consumer) {
    auto isRepeatable = [&](Value value) {
      Operation *op = value.getDefiningOp();
      // Others are stored in any case, or are small and dear.
      return groupOf.lookup(op) == &producer &&
             !isa<ReduceOp, PartialSumsOp, TakeOp>(op) &&
             llvm::all_of(op->getUsers(), isFusible) &&
             (shapeOf(value) == ArrayRef(producer.domain.shape) ||
              !producer.domain.canStore(shapeOf(value))) &&
             (!isCostly(op) || consumer.domain.canStore(shapeOf(value)));
    };
    auto countBytes = [&](Value value) {
      bool isLarge = shapeOf(value) == ArrayRef(producer.domain.shape);
      return isLarge && !isGenerator(value.getDefiningOp())
                 ? estimateBytes(typeOf(value))
                 : 0;
    };
    llvm::SetVector<Value> reads = listInputs(consumer);
    llvm::SetVector<Operation *> needed;
    int64_t spared = 0;
    for (Value input : llvm::make_filter_range(reads, isRepeatable)) {
      needed.insert(input.getDefiningOp());
      spared += countBytes(input);
    }
    for (size_t next = 0; next < needed.size(); ++next) {
      for (Value operand : needed[next]->getOperands()) {
        Operation *op = operand.getDefiningOp();
        if (isRepeatable(operand)) {
          needed.insert(op);
        } else if (reads.insert(operand)) {
          spared -= countBytes(operand);
          if (!canWait(operand) ||
              (groupOf.lookup(op) == &producer &&
               !producer.domain.canStore(shapeOf(operand))))
            return;
        }
      }
    }
    if (needed.empty() || spared < 0 ||
        needed.size() + consumer.ops.size() > maxGroupOps)
      return;
    copyInto(consumer, needed.takeVector(), producer.ops.back());
    sortByPlace(producer.ops);
    SmallVector<Operation *> live;
    for (Operation *op : llvm::reverse(producer.ops)) {
      if (op->use_empty()) {
        groupOf.erase(op);
        op->erase();
      } else {
        live.push_back(op);
      }
    }
    producer.ops.assign(live.rbegin(), live.rend());
  }

  /// The copies follow `last`, where their own group's fusion will stand, since
  /// one of them may come to be the last op of `consumer`.
  void copyInto(Group &consumer, SmallVector<Operation *> ops,
                Operation *last) {
    sortByPlace(ops);
    OpBuilder builder(last);
    IRMapping mapping;
    for (Operation *&op : ops) {
      op = builder.clone(*op, mapping);
      order.moveAfter(op, last);
      last = op;
      groupOf[op] = &consumer;
    }
    for (Operation *op : consumer.ops)
      for (OpOperand &operand : op->getOpOperands())
        operand.set(mapping.lookupOrDefault(operand.get()));
    consumer.ops.insert(consumer.ops.begin(), ops.begin(), ops.end());
  }

  BlockOrder order;
  DenseMap<Operation *, Group *> groupOf;
};

/// Replaces `ops`, which are in order, with a fusion where the last one stands.
void outline(ArrayRef<Operation *> ops) {
  DenseSet<Operation *> members(llvm::from_range, ops);
  auto isMember = [&](Operation *op) { return members.contains(op); };
  llvm::SetVector<Value> inputs;
  llvm::SetVector<Operation *> generators;
  SmallVector<Value> outputs;
  for (Operation *op : ops) {
    for (Value operand : op->getOperands()) {
      Operation *producer = operand.getDefiningOp();
      if (isGenerator(producer))
        generators.insert(producer);
      else if (!isMember(producer))
        inputs.insert(operand);
    }
    if (op == ops.back() || !llvm::all_of(op->getUsers(), isMember))
      outputs.push_back(op->getResult(0));
  }

  Builder builder(ops.back());
  auto fusion = FusionOp::create(builder, ValueRange(outputs).getTypes(),
                                 inputs.getArrayRef());
  Block &body = fusion.getRegion().emplaceBlock();
  IRMapping mapping;
  for (Value input : inputs)
    mapping.map(input, body.addArgument(input.getType(), input.getLoc()));
  builder.setInsertionPointToEnd(&body);
  for (Operation *generator : generators)
    builder.clone(*generator, mapping);
  for (Operation *op : ops)
    builder.clone(*op, mapping);
  YieldOp::create(builder, llvm::map_to_vector(outputs, [&](Value output) {
                    return mapping.lookup(output);
                  }));

  for (auto [output, result] : llvm::zip(outputs, fusion.getResults()))
    output.replaceAllUsesWith(result);
  for (Operation *op : llvm::reverse(ops))
    op->erase();
  for (Value result : fusion.getResults())
    for (Operation *user : result.getUsers())
      if (isa<SaveOp>(user))
        user->moveAfter(fusion);
}

/// Gives each user that is not a kernel its own copy of a generator's tensor,
/// which can then be written just where that user needs it.
void materialize(Operation *generator) {
  for (OpOperand &use : llvm::make_early_inc_range(generator->getUses())) {
    Operation *copy = OpBuilder(use.getOwner()).clone(*generator);
    use.set(copy->getResult(0));
    outline(copy);
  }
  generator->erase();
}

/// A table lies in memory, and is not also read along a fusion's domain.
void setTablesApart(FuncOp function) {
  for (TakeOp take : function.getOps<TakeOp>()) {
    Builder builder(take);
    take.getTableMutable().set(
        ReshapeOp::create(builder, take.getTable().getType(), take.getTable()));
  }
}

struct FusePass : impl::FuseBase<FusePass> {
  void runOnOperation() override {
    for (FuncOp function : getOperation().getOps<FuncOp>()) {
      setTablesApart(function);
      Grouping grouping(function);
      for (const Group &group : grouping.groups)
        if (!group.ops.empty())
          outline(group.ops);
      for (Operation *op : llvm::filter_to_vector(
               llvm::make_pointer_range(*function.getBody()), isGenerator))
        materialize(op);
    }
  }
};

} // namespace
} // namespace dsx
