// Sorts the ops of a step into those that float and those that are placed.

#include "passes/pipeline/StepGraph.h"

using namespace mlir;

namespace dsx {
namespace {

/// Says which ops of a forward float. It must see them in their order.
class FloatPolicy {
public:
  FloatPolicy(FuncOp step, const CostModel &costs) : costs(costs) {
    for (AssignOp assign : step.getOps<AssignOp>())
      overwritten.insert(assign.getIndex());
  }

  bool allows(Operation *op) {
    // Only the stage that writes an input has its newest value.
    if (auto input = dyn_cast<InputOp>(op)) {
      if (overwritten.contains(input.getIndex()))
        return false;
      repeatTimes[input] = 0;
      return true;
    }
    if (!isPure(op) || op->hasTrait<trait::Moves>() || isa<MeasureOp>(op))
      return false;
    bool isView = op->hasTrait<trait::View>();
    bool onlyWeights = followsFromWeights(op, isView);
    return isWorthRepeating(op, isView) || onlyWeights || isView;
  }

private:
  bool followsFromWeights(Operation *op, bool isView) {
    if (!(isView || op->hasTrait<trait::Elementwise>() ||
          isa<WeightOp, ConstantOp, DequantizeOp>(op)) ||
        !llvm::all_of(op->getOperands(), [&](Value operand) {
          return fromWeights.contains(operand);
        }))
      return false;
    fromWeights.insert_range(op->getResults());
    return true;
  }

  bool isWorthRepeating(Operation *op, bool isView) {
    int64_t repeating = costs.getTime(op), sending = 0;
    for (Value operand : op->getOperands()) {
      auto found = repeatTimes.find(operand);
      if (found == repeatTimes.end())
        return false;
      repeating += found->second;
    }
    for (Value result : op->getResults())
      sending += costs.getSendTime(result);
    if (isa<WeightOp>(op) || (repeating > sending && !isView))
      return false;
    for (Value result : op->getResults())
      repeatTimes[result] = repeating;
    return true;
  }

  const CostModel &costs;
  DenseSet<uint64_t> overwritten;
  /// Values that follow cheaply from weights and constants alone.
  DenseSet<Value> fromWeights;
  /// For values that float and need no weight, the time to compute them.
  DenseMap<Value, int64_t> repeatTimes;
};

} // namespace

StepGraph::StepGraph(FuncOp step, const CostModel &costs) {
  if (Block::iterator start = findBackward(step);
      start != step.getBody()->end())
    firstOfBackward = &*start;
  DenseSet<Attribute> learning;
  for (GradientOp gradient : step.getOps<GradientOp>())
    learning.insert(gradient.getTargetAttr());

  FloatPolicy policy(step, costs);
  for (Operation &op : *step.getBody()) {
    auto usesAnyOf = [&](const DenseSet<Value> &set) {
      return llvm::any_of(op.getOperands(),
                          [&](Value operand) { return set.contains(operand); });
    };
    auto weight = dyn_cast<WeightOp>(op);
    if (weight ? learning.contains(weight.getTargetAttr()) : usesAnyOf(trained))
      trained.insert_range(op.getResults());
    bool flows = isa<CotangentOp>(op) || usesAnyOf(gradients);
    if (flows)
      gradients.insert_range(op.getResults());
    add(&op, isInBackward(&op)
                 ? op.hasTrait<trait::View>() || (!flows && isPure(&op))
                 : policy.allows(&op));
  }
}

void StepGraph::add(Operation *op, bool floating) {
  llvm::SetVector<Value> needed;
  for (Value operand : op->getOperands())
    needed.insert_range(sources[operand]);
  for (Value result : op->getResults())
    if (floating && !isa<WeightOp>(op))
      sources[result].assign(needed.begin(), needed.end());
    else
      sources[result] = {result};
  if (floating)
    return;
  (isInBackward(op) ? backward : forward).push_back(op);
  needs[op].assign(needed.begin(), needed.end());
  for (Value value : needed)
    users[value].push_back(op);
}

ArrayRef<Operation *> StepGraph::getUsers(Value value) const {
  auto found = users.find(value);
  return found == users.end() ? ArrayRef<Operation *>() : found->second;
}

int64_t Staging::findHolder(FlatSymbolRefAttr parameter, int64_t stage) const {
  const Stages &stages = getHolders(parameter);
  const auto *after = llvm::upper_bound(stages, stage);
  return after == stages.begin() ? *after : *std::prev(after);
}

} // namespace dsx
