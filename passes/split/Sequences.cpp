// Attention names the dimension, and propagation finds it everywhere else.

#include "passes/split/Sequences.h"

using namespace mlir;

namespace dsx {
namespace {

SplitAttr splitLength(MeshAxis axis, int64_t dim, Size length, bool ring) {
  if (!ring)
    return SplitAttr::make(axis, dim, {{length, 1}});
  Size early = ceilDiv(length, 2);
  return SplitAttr::make(axis, dim, {{early, 1}, {length - early, 1, true}});
}

template <typename Op>
Way spreadAttention(Op op, MeshAxis axis, bool ring) {
  Size length = shapeOf(op.getQuery())[2], keyLength = shapeOf(op.getKey())[2];
  // A ring's causal blocks need queries and keys that are cut alike.
  ring &= !op.getCausal() || length == keyLength;
  Placing queries{splitLength(axis, 2, length, ring)};
  Placing keys{splitLength(axis, 2, keyLength, ring)};
  Placing mask = ring && op.getMask() && shapeOf(op.getMask())[2] != 1
                     ? queries
                     : Placing();
  Way way{{}, ring ? Way::Spread::Ring : Way::Spread::Ulysses};
  constexpr bool isGrad = std::is_same_v<Op, AttentionGradOp>;
  way.ports.append(isGrad ? 4 : 1, queries);
  way.ports.append(2, keys);
  if (op.getMask())
    way.ports.push_back(mask);
  way.ports.append({queries, isGrad ? keys : queries});
  if (isGrad)
    way.ports.push_back(keys);
  if (op->getNumResults() == 4)
    way.ports.push_back(mask.split ? mask : Placing::ofSum());
  return way;
}

} // namespace

WeightOp findWeight(Value value) {
  Operation *op = value.getDefiningOp();
  while (op->hasTrait<trait::View>() || isa<CastOp>(op))
    op = op->getOperand(0).getDefiningOp();
  return dyn_cast<WeightOp>(op);
}

SmallVector<MatmulOp> listScoreProducts(FuncOp step, const Propagation &plan) {
  auto isActivation = [&](Value value) {
    return !findWeight(value) && !plan.floats(value.getDefiningOp());
  };
  return llvm::filter_to_vector(step.getOps<MatmulOp>(), [&](MatmulOp op) {
    return plan.isInForward(op) && op.getType().getRank() == 3 &&
           isActivation(op.getLhs()) && isActivation(op.getRhs());
  });
}

void splitSequences(FuncOp step, MeshAxis axis, bool ring, Propagation &plan) {
  for (Operation &op : *step.getBody()) {
    if (plan.ways.contains(&op))
      continue;
    if (auto attention = dyn_cast<AttentionOp>(op))
      plan.assign(&op, spreadAttention(attention, axis, ring));
    if (auto grad = dyn_cast<AttentionGradOp>(op))
      plan.assign(&op, spreadAttention(grad, axis, ring));
  }
  for (MatmulOp product : listScoreProducts(step, plan))
    if (std::optional<Way> way = findWay(
            product, 0, splitLength(axis, 1, shapeOf(product)[1], ring));
        way && !plan.ways.contains(product))
      plan.assign(product, *way);
  plan.run();
}

} // namespace dsx
