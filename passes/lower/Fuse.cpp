// Groups ops into fusions, in one walk over each function.
//
// A group is open until an op outside it uses one of its values. Open groups
// have no such users yet, so they can be merged and moved down to their last op
// without making a cycle.

#include "dialect/Builder.h"
#include "passes/Passes.h"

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

class Grouping {
public:
  explicit Grouping(FuncOp function) {
    for (Operation &op : *function.getBody()) {
      // Saving only says where a value is stored, so it can wait for the group.
      if (isGenerator(&op) || isa<SaveOp>(op))
        continue;
      Group *own = nullptr;
      if (isFusible(&op)) {
        own = &groups.emplace_back(Group{{&op}, Domain::of(&op)});
        groupOf[&op] = own;
      }
      for (Value operand : op.getOperands()) {
        Group *producer = groupOf.lookup(operand.getDefiningOp());
        if (producer && producer != own && !(own && merge(*producer, *own)))
          producer->open = false;
      }
    }
  }

  /// Merged groups are left without ops.
  std::deque<Group> groups;

private:
  /// Moves the ops of `producer` to `consumer`, if one kernel serves both well.
  bool merge(Group &producer, Group &consumer) {
    std::optional<Domain> domain = producer.domain.join(consumer.domain);
    if (!producer.open || !domain ||
        producer.ops.size() + consumer.ops.size() > maxGroupOps)
      return false;
    // A reduction to one number runs on one thread; keep other work out of it.
    if (!domain->reduced.empty() && domain->canStore({}) &&
        typeOf(consumer.ops.back()->getResult(0)).getNumElements() != 1)
      return false;
    auto isInside = [&](Operation *user) {
      Group *group = groupOf.lookup(user);
      return group == &producer || group == &consumer;
    };
    // A value smaller than the domain is computed again for each repeat.
    for (Operation *op : llvm::concat<Operation *>(producer.ops, consumer.ops))
      if (!domain->canStore(shapeOf(op->getResult(0))) &&
          (isCostly(op) || !llvm::all_of(op->getUsers(), isInside)))
        return false;

    for (Operation *op : producer.ops)
      groupOf[op] = &consumer;
    consumer.ops.insert(consumer.ops.begin(), producer.ops.begin(),
                        producer.ops.end());
    consumer.domain = *domain;
    producer.ops.clear();
    return true;
  }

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

struct FusePass : impl::FuseBase<FusePass> {
  void runOnOperation() override {
    for (FuncOp function : getOperation().getOps<FuncOp>()) {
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
