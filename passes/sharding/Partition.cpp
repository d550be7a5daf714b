// Views and ops that float are written only when a user asks, in the placement
// that it asks for. So all views of a tensor share one conversion, and what
// follows from the inputs alone needs none.

#include "passes/sharding/Partition.h"

#include "passes/analysis/Liveness.h"

using namespace mlir;

namespace dsx {

OpSharding makeWholeOpSharding(Operation *op) {
  return {
      SmallVector<TensorSharding>(op->getNumOperands() + op->getNumResults())};
}

bool Partition::isComputedOnDemand(Operation *op) const {
  return rearranges(op) || (plan.floats(op) && !isa<InputOp>(op));
}

TensorSharding Partition::findHome(Value value) const {
  Operation *op = value.getDefiningOp();
  if (!rearranges(op))
    return homes.lookup(value);
  TensorSharding home = findHome(op->getOperand(0));
  if (!home.split)
    return home;
  std::optional<OpSharding> sharding = findOpSharding(op, 0, home.split);
  return sharding ? sharding->ports.back() : TensorSharding();
}

void Partition::define(Value value, TensorSharding placement,
                       const Parts &parts) {
  homes.try_emplace(value, placement);
  known[value].emplace_back(placement, parts);
}

SmallVector<Partition::Parts> Partition::compute(Operation *op,
                                                 const OpSharding &sharding) {
  SmallVector<Parts> operands, results(op->getNumResults());
  for (auto [operand, placement] : llvm::zip(op->getOperands(), sharding.ports))
    operands.push_back(get(operand, placement));
  bool whole = llvm::all_of(sharding.ports,
                            [](TensorSharding p) { return p.isWhole(); });
  Location user = builder.getLoc();
  builder.setLoc(op->getLoc());
  for (size_t part = 0; part < (whole ? 1 : places.size()); ++part) {
    auto own = llvm::map_to_vector(operands, [&](const Parts &parts) {
      return parts[std::min(part, parts.size() - 1)];
    });
    SmallVector<Value> values(
        whole
            ? SmallVector<Value>(cloneWith(builder, op, own, {})->getResults())
            : localize(builder, op, sharding, own, places[part]));
    for (auto [result, value, parts] :
         llvm::zip(op->getResults(), values, results)) {
      note(value, sharding.ofResult(result));
      parts.push_back(value);
    }
  }
  builder.setLoc(user);
  return results;
}

Partition::Parts Partition::derive(OpResult value, TensorSharding wanted) {
  Operation *op = value.getOwner();
  if (!isComputedOnDemand(op)) {
    // A whole tensor that is at hand gives any piece for free.
    auto source = llvm::find_if(
        known[value], [](const auto &entry) { return entry.first.isWhole(); });
    if (source == known[value].end())
      source = known[value].begin();
    auto [from, parts] = *source;
    if (from.split && wanted.split &&
        from.split.getDim() == wanted.split.getDim())
      return convert(get(value, {}), {}, wanted);
    return convert(parts, from, wanted);
  }
  std::optional<OpSharding> sharding;
  if (wanted.isWhole())
    sharding = makeWholeOpSharding(op);
  else if (wanted.split)
    sharding = findOpSharding(
        op, op->getNumOperands() + value.getResultNumber(), wanted.split);
  else if (rearranges(op))
    sharding = OpSharding{{wanted, wanted}};
  if (!sharding)
    return convert(get(value, {}), {}, wanted);
  return compute(op, *sharding)[value.getResultNumber()];
}

Partition::Parts Partition::get(Value value, TensorSharding wanted) {
  for (const auto &[placement, parts] : known[value])
    if (placement == wanted)
      return parts;
  Parts parts = derive(cast<OpResult>(value), wanted);
  known[value].emplace_back(wanted, parts);
  return parts;
}

/// An op without a sharding leaves a sum pending if it can, since that sum may
/// yet join others.
OpSharding Partition::chooseOpSharding(Operation *op) const {
  OpSharding sharding = plan.shardings.lookup_or(op, makeWholeOpSharding(op));
  auto isTerm = [&](Value operand) {
    return findHome(operand).partial &&
           (operand.hasOneUse() || isa<ReachedOp>(op));
  };
  if (!plan.shardings.contains(op) && keepsTerms(op, isTerm)) {
    for (auto [placement, operand] :
         llvm::zip(sharding.ports, op->getOperands()))
      placement.partial = isTerm(operand);
    sharding.ports.back().partial = true;
  }
  // It asks only whether its cotangents exist.
  if (auto reached = dyn_cast<ReachedOp>(op))
    for (auto [index, cotangent] : llvm::enumerate(reached.getCotangents()))
      sharding.ports[index + 1] = findHome(cotangent);
  return sharding;
}

void Partition::rewriteAs(Operation *op, const OpSharding &sharding) {
  for (auto [result, parts] :
       llvm::zip(op->getResults(), compute(op, sharding)))
    define(result, sharding.ofResult(result), parts);
}

void Partition::rewrite(Operation *op) { rewriteAs(op, chooseOpSharding(op)); }

void Partition::run() {
  auto old = llvm::to_vector(llvm::make_pointer_range(*function.getBody()));
  for (Operation *op : old) {
    builder.setInsertionPoint(op);
    builder.setLoc(op->getLoc());
    if (!isComputedOnDemand(op))
      rewrite(op);
  }
  for (Operation *op : llvm::reverse(old))
    op->erase();
  eraseDeadOps(function);
}

} // namespace dsx
