// Attention names the dimension, and propagation finds it everywhere else.

#include "passes/sharding/MeshPartition.h"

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
OpSharding spreadAttention(Op op, MeshAxis axis, bool ring) {
  Size length = shapeOf(op.getQuery())[2], keyLength = shapeOf(op.getKey())[2];
  // A ring's causal blocks need queries and keys that are cut alike.
  // And no step of a ring knows whether a query is blind.
  ring &= (!op.getCausal() || length == keyLength) && !op.getBlindAverages();
  TensorSharding queries{splitLength(axis, 2, length, ring)};
  TensorSharding keys{splitLength(axis, 2, keyLength, ring)};
  TensorSharding mask = ring && op.getMask() && shapeOf(op.getMask())[2] != 1
                            ? queries
                            : TensorSharding();
  OpSharding sharding{
      {}, ring ? OpSharding::Spread::Ring : OpSharding::Spread::Ulysses};
  constexpr bool isGrad = std::is_same_v<Op, AttentionGradOp>;
  sharding.ports.append(isGrad ? 4 : 1, queries);
  sharding.ports.append(2, keys);
  if (op.getMask())
    sharding.ports.push_back(mask);
  if (op.hasSegments())
    sharding.ports.append({ring ? queries : TensorSharding(), {}});
  sharding.ports.append({queries, isGrad ? keys : queries});
  if (isGrad)
    sharding.ports.push_back(keys);
  if (op->getNumResults() == 4)
    sharding.ports.push_back(mask.split ? mask : TensorSharding::ofSum());
  return sharding;
}

} // namespace

WeightOp findWeight(Value value) {
  value = skipViews(value);
  while (auto cast = value.getDefiningOp<CastOp>())
    value = skipViews(cast.getInput());
  return value.getDefiningOp<WeightOp>();
}

SmallVector<MatmulOp> listScoreMatmuls(FuncOp step, const Propagation &plan) {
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
    if (plan.shardings.contains(&op))
      continue;
    if (auto attention = dyn_cast<AttentionOp>(op))
      plan.assign(&op, spreadAttention(attention, axis, ring));
    if (auto grad = dyn_cast<AttentionGradOp>(op))
      plan.assign(&op, spreadAttention(grad, axis, ring));
  }
  for (MatmulOp matmul : listScoreMatmuls(step, plan))
    if (std::optional<OpSharding> sharding = findOpSharding(
            matmul, 0, splitLength(axis, 1, shapeOf(matmul)[1], ring));
        sharding && !plan.shardings.contains(matmul))
      plan.assign(matmul, *sharding);
  plan.run();
}

} // namespace dsx
