// Views and ops that float are written only when a user asks, in the placing
// that it asks for. So all views of a tensor share one conversion, and what
// follows from the inputs alone needs none.

#include "passes/split/Partition.h"

#include "passes/analysis/Liveness.h"

using namespace mlir;

namespace dsx {

Way makeWholeWay(Operation *op) {
  return {SmallVector<Placing>(op->getNumOperands() + op->getNumResults())};
}

bool Partition::isComputedOnDemand(Operation *op) const {
  return rearranges(op) || (plan.floats(op) && !isa<InputOp>(op));
}

Placing Partition::findHome(Value value) const {
  Operation *op = value.getDefiningOp();
  if (!rearranges(op))
    return homes.lookup(value);
  Placing home = findHome(op->getOperand(0));
  if (!home.split)
    return home;
  std::optional<Way> way = findWay(op, 0, home.split);
  return way ? way->ports.back() : Placing();
}

void Partition::define(Value value, Placing placing, const Parts &parts) {
  homes.try_emplace(value, placing);
  known[value].emplace_back(placing, parts);
}

SmallVector<Partition::Parts> Partition::compute(Operation *op,
                                                 const Way &way) {
  SmallVector<Parts> operands, results(op->getNumResults());
  for (auto [operand, placing] : llvm::zip(op->getOperands(), way.ports))
    operands.push_back(get(operand, placing));
  bool whole = llvm::all_of(way.ports, [](Placing p) { return p.isWhole(); });
  Location user = builder.getLoc();
  builder.setLoc(op->getLoc());
  for (size_t part = 0; part < (whole ? 1 : places.size()); ++part) {
    auto own = llvm::map_to_vector(operands, [&](const Parts &parts) {
      return parts[std::min(part, parts.size() - 1)];
    });
    SmallVector<Value> values(
        whole
            ? SmallVector<Value>(cloneWith(builder, op, own, {})->getResults())
            : localize(builder, op, way, own, places[part]));
    for (auto [result, value, parts] :
         llvm::zip(op->getResults(), values, results)) {
      note(value, way.ofResult(result));
      parts.push_back(value);
    }
  }
  builder.setLoc(user);
  return results;
}

Partition::Parts Partition::derive(OpResult value, Placing wanted) {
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
  std::optional<Way> way;
  if (wanted.isWhole())
    way = makeWholeWay(op);
  else if (wanted.split)
    way = findWay(op, op->getNumOperands() + value.getResultNumber(),
                  wanted.split);
  else if (rearranges(op))
    way = Way{{wanted, wanted}};
  if (!way)
    return convert(get(value, {}), {}, wanted);
  return compute(op, *way)[value.getResultNumber()];
}

Partition::Parts Partition::get(Value value, Placing wanted) {
  for (const auto &[placing, parts] : known[value])
    if (placing == wanted)
      return parts;
  Parts parts = derive(cast<OpResult>(value), wanted);
  known[value].emplace_back(wanted, parts);
  return parts;
}

/// An op without a way leaves a sum pending if it can, since that sum may yet
/// join others.
Way Partition::chooseWay(Operation *op) const {
  Way way = plan.ways.lookup_or(op, makeWholeWay(op));
  auto isTerm = [&](Value operand) {
    return findHome(operand).partial &&
           (operand.hasOneUse() || isa<ReachedOp>(op));
  };
  if (!plan.ways.contains(op) && keepsTerms(op, isTerm)) {
    for (auto [placing, operand] : llvm::zip(way.ports, op->getOperands()))
      placing.partial = isTerm(operand);
    way.ports.back().partial = true;
  }
  // It asks only whether its cotangents exist.
  if (auto reached = dyn_cast<ReachedOp>(op))
    for (auto [index, cotangent] : llvm::enumerate(reached.getCotangents()))
      way.ports[index + 1] = findHome(cotangent);
  return way;
}

void Partition::rewriteAs(Operation *op, const Way &way) {
  for (auto [result, parts] : llvm::zip(op->getResults(), compute(op, way)))
    define(result, way.ofResult(result), parts);
}

void Partition::rewrite(Operation *op) { rewriteAs(op, chooseWay(op)); }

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
