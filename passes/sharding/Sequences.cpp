// Attention or a scan names the dimension, and propagation finds it everywhere
// else.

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

/// As in Ulysses, a rank runs `op` on all tokens of some heads or channels. Its
/// `tokens` are split by sequence everywhere else.
void tradeTokens(Operation *op, size_t port, SplitAttr own,
                 ArrayRef<Value> tokens, bool ring, Propagation &plan) {
  std::optional<OpSharding> sharding = findOpSharding(op, port, own);
  if (!sharding || plan.floats(op))
    return;
  plan.shardings[op] = *sharding;
  for (Value each : tokens)
    if (each)
      plan.seed(each,
                splitLength(own.getMeshAxis(), 1, shapeOf(each)[1], ring));
}

void spreadRecurrence(Operation *any, MeshAxis axis, bool ring,
                      Propagation &plan) {
  auto byChannels = [&](Value input) {
    return SplitAttr::make(axis, 2, {{shapeOf(input)[2], 1}});
  };
  if (auto op = dyn_cast<ScanOp>(any))
    tradeTokens(op, 2, splitHeads(op.getKey(), op.getValue(), axis),
                {op.getQuery(), op.getKey(), op.getValue(), op.getDecay(),
                 op.getBeta(), op.getOutput()},
                ring, plan);
  if (auto op = dyn_cast<ScanGradOp>(any))
    tradeTokens(op, 0, splitHeads(op.getKey(), op.getValue(), axis),
                {op.getGrad(), op.getQueryGrad(), op.getKeyGrad(),
                 op.getValueGrad(), op.getDecayGrad(), op.getBetaGrad()},
                ring, plan);
  if (auto op = dyn_cast<CausalConvOp>(any))
    tradeTokens(op, 0, byChannels(op), {op.getInput(), op}, ring, plan);
  if (auto op = dyn_cast<CausalConvGradOp>(any))
    tradeTokens(op, 0, byChannels(op.getGrad()),
                {op.getGrad(), op.getInputGrad()}, ring, plan);
}

} // namespace

SplitAttr splitHeads(Value key, Value value, MeshAxis axis) {
  Size heads = shapeOf(value)[2], groups = shapeOf(key)[2];
  groups = groups == 1 ? heads : groups;
  return SplitAttr::make(axis, 2,
                         {{groups, divideExactly(heads, groups).value_or(1)}});
}

WeightOp findWeight(Value value) {
  value = skipViews(value);
  while (isa<CastOp, DequantizeOp>(value.getDefiningOp()))
    value = skipViews(value.getDefiningOp()->getOperand(0));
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
    spreadRecurrence(&op, axis, ring, plan);
  }
  for (MatmulOp matmul : listScoreMatmuls(step, plan))
    if (std::optional<OpSharding> sharding = findOpSharding(
            matmul, 0, splitLength(axis, 1, shapeOf(matmul)[1], ring));
        sharding && !plan.shardings.contains(matmul))
      plan.assign(matmul, *sharding);
  plan.run();
}

} // namespace dsx
