// Turns dense masks and repeated heads back into attention's own structure.

#include "passes/Passes.h"
#include "passes/simplify/MaskStructure.h"
#include "passes/simplify/Simplify.h"
#include "passes/simplify/WrittenAttention.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_RECOGNIZEATTENTION
#include "passes/Passes.h.inc"

namespace {

template <typename Op>
void structureMask(Op op) {
  Value mask = op.getMask();
  if (!mask)
    return;
  Shape scores(shapeOf(op.getQuery()));
  scores.back() = shapeOf(op.getKey())[2];
  MaskStructure structure(scores, op.getCausal());
  bool isBoolean = elementOf(mask).isInteger(1);
  if (isBoolean)
    structure.require(mask, /*negated=*/false);
  // What PyTorch's kernels give a query that only a finite number hides all
  // keys from, only the same kernels give.
  if (isBoolean || (structure.add(mask) &&
                    (structure.countFinite() == 0 ||
                     (structure.isStructured() && !structure.mayBlind()))))
    return structure.applyTo(op);
  MaskPart least = MaskPart::of(mask);
  op.getMaskingMutable().assign(
      Builder(op).reshape(least.value, least.getMaskShape()));
}

template <typename Op>
void estimateKeys(Op op, int64_t documentLength) {
  Size keys = shapeOf(op.getKey())[2];
  bool isPacked = documentLength > 0 && keys == shapeOf(op.getQuery())[2];
  if (op.getMask() || !(isPacked || op.hasWindow()))
    return;
  auto least = [](Size size, std::optional<uint64_t> bound) {
    return bound ? Size::apply(Size::Kind::Min, size,
                               static_cast<int64_t>(*bound))
                 : size;
  };
  Size length = isPacked ? least(keys, documentLength) : keys;
  // Of the triangle on one side of the diagonal, a window leaves a trapezium.
  auto countSide = [&](std::optional<uint64_t> window) {
    Size width = least(length, window);
    return Size::apply(Size::Kind::FloorDiv, width * (length * 2 - width),
                       Size::apply(Size::Kind::Max, length, 1));
  };
  Size seen = countSide(op.getWindowLeft());
  if (!op.getCausal())
    seen = seen + countSide(op.getWindowRight());
  op.setTypicalKeysAttr(SizeAttr::get(op.getContext(), seen));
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
  using Base::Base;

  void runOnOperation() override {
    bool folded = false;
    for (FuncOp function : getOperation().getOps<FuncOp>())
      folded |= foldWrittenAttention(function);
    // Repeated heads are matched in their simplified form.
    if (folded)
      simplifyModule(getOperation());
    auto recognize = [&](auto op) {
      // A mask with a gradient is a learned bias, whose shape must stay.
      if (op->getNumResults() < 4)
        structureMask(op);
      estimateKeys(op, documentLength);
      groupHeads(op);
    };
    for (FuncOp function : getOperation().getOps<FuncOp>()) {
      llvm::for_each(llvm::to_vector(function.getOps<AttentionOp>()),
                     recognize);
      llvm::for_each(llvm::to_vector(function.getOps<AttentionGradOp>()),
                     recognize);
    }
  }
};

} // namespace
} // namespace dsx
