// Turns dense masks and repeated heads back into attention's own structure.

#include "dialect/Builder.h"
#include "passes/Passes.h"
#include "passes/analysis/MaskStructure.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_RECOGNIZEATTENTION
#include "passes/Passes.h.inc"

namespace {

template <typename Op>
void structureMask(Op op) {
  if (!op.getMask())
    return;
  MaskStructure structure = analyzeMask(op.getMask());
  Builder builder(op);
  Value mask;
  for (const MaskPart &part : structure.parts) {
    Value next = builder.reshape(part.value, part.getMaskShape());
    mask = mask ? builder.map<AndOp>(mask, next) : next;
  }
  op.getMaskMutable().assign(mask ? ValueRange(mask) : ValueRange());
  op.setCausal(op.getCausal() || structure.causal);
}

/// Matches `[b, g, 1, k, d]`, broadcast to `[b, g, r, k, d]` and reshaped to
/// `[b, g*r, k, d]`.
BroadcastOp matchRepeat(Value heads) {
  auto reshape = heads.getDefiningOp<ReshapeOp>();
  auto repeat =
      reshape ? reshape.getInput().getDefiningOp<BroadcastOp>() : nullptr;
  if (!repeat || repeat.getType().getRank() != 5)
    return nullptr;
  ArrayRef<Size> s = shapeOf(repeat);
  bool matches = shapeOf(heads).equals({s[0], s[1] * s[2], s[3], s[4]}) &&
                 shapeOf(repeat.getInput()).equals({s[0], s[1], 1, s[3], s[4]});
  return matches ? repeat : nullptr;
}

/// Matches the gradient of `repeat`, as the only use of `gradient`.
ReduceOp matchRepeatGrad(Value gradient, BroadcastOp repeat) {
  if (!gradient.hasOneUse())
    return nullptr;
  auto reshape = dyn_cast<ReshapeOp>(*gradient.user_begin());
  if (!reshape || !reshape->hasOneUse() || shapeOf(reshape) != shapeOf(repeat))
    return nullptr;
  auto sum = dyn_cast<ReduceOp>(*reshape->user_begin());
  bool matches = sum && sum.getKind() == "sum" &&
                 shapeOf(sum) == shapeOf(repeat.getInput());
  return matches ? sum : nullptr;
}

/// Makes `operand` the heads before they were repeated.
void ungroup(OpOperand &operand, BroadcastOp repeat) {
  ArrayRef<Size> s = shapeOf(repeat);
  operand.set(Builder(operand.getOwner())
                  .reshape(repeat.getInput(), {s[0], s[1], s[3], s[4]}));
}

/// Takes the gradient straight from attention, which sums over the repeats.
void ungroupGrad(Value gradient, ReduceOp sum, Value grouped) {
  gradient.setType(typeOf(gradient).withShape(shapeOf(grouped)));
  if (!sum)
    return;
  Operation *reshape = sum.getInput().getDefiningOp();
  sum.replaceAllUsesWith(Builder(sum).reshape(gradient, shapeOf(sum)));
  sum.erase();
  reshape->erase();
}

template <typename Op>
void groupHeads(Op op) {
  BroadcastOp keys = matchRepeat(op.getKey());
  BroadcastOp values = matchRepeat(op.getValue());
  if (!keys || !values || shapeOf(keys)[1] != shapeOf(values)[1])
    return;
  auto grad = dyn_cast<AttentionGradOp>(op.getOperation());
  ReduceOp keySum, valueSum;
  if (grad) {
    keySum = matchRepeatGrad(grad.getKeyGrad(), keys);
    valueSum = matchRepeatGrad(grad.getValueGrad(), values);
    if ((!keySum && !grad.getKeyGrad().use_empty()) ||
        (!valueSum && !grad.getValueGrad().use_empty()))
      return;
  }
  ungroup(op.getKeyMutable(), keys);
  ungroup(op.getValueMutable(), values);
  if (grad) {
    ungroupGrad(grad.getKeyGrad(), keySum, op.getKey());
    ungroupGrad(grad.getValueGrad(), valueSum, op.getValue());
  }
}

struct RecognizeAttentionPass
    : impl::RecognizeAttentionBase<RecognizeAttentionPass> {
  void runOnOperation() override {
    for (FuncOp function : getOperation().getOps<FuncOp>()) {
      for (AttentionOp op : llvm::to_vector(function.getOps<AttentionOp>())) {
        structureMask(op);
        groupHeads(op);
      }
      for (auto op : llvm::to_vector(function.getOps<AttentionGradOp>())) {
        // A mask with a gradient is a learned bias, whose shape must stay.
        if (!op.getMaskGrad())
          structureMask(op);
        groupHeads(op);
      }
    }
  }
};

} // namespace
} // namespace dsx
