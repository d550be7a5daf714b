// Verifiers of the ops in UpdateOps.td.

#include "dialect/Ops.h"

using namespace mlir;

namespace dsx {
namespace {

/// `state` has each operand's shape, or nothing where it is as the weight.
LogicalResult verifyUpdate(Operation *op, int64_t settings, size_t minState,
                           ArrayRef<std::optional<Shape>> state) {
  size_t given = op->getNumOperands() - 4;
  if (given < minState || given > state.size())
    return op->emitOpError() << "needs " << minState << " to " << state.size()
                             << " state operands";
  if (op->getNumResults() != given + 1)
    return op->emitOpError("needs a result for the weight and for each state");
  TensorType weight = typeOf(op->getOperand(2));
  if (!isa<FloatType>(weight.getElementType()))
    return op->emitOpError("needs floating-point weights");
  for (size_t index = 0; index <= given; ++index) {
    std::optional<Shape> shape = index ? state[index - 1] : std::nullopt;
    for (Value value : {op->getOperand(3 + index), Value(op->getResult(index))})
      if (shape ? typeOf(value) != weight.withShape(*shape)
                : typeOf(value) != weight)
        return op->emitOpError() << "mixes " << describe(value.getType())
                                 << " with weights of " << describe(weight);
  }
  MLIRContext *context = op->getContext();
  return failure(failed(expectTensor(op, "settings", op->getOperand(0),
                                     {settings}, Float64Type::get(context))) ||
                 failed(expectTensor(op, "a scale", op->getOperand(1), {},
                                     Float32Type::get(context))));
}

constexpr std::nullopt_t same = std::nullopt;

} // namespace

LogicalResult GradNormOp::verify() {
  for (Value gradient : getGradients())
    if (!isa<FloatType>(elementOf(gradient)) ||
        llvm::any_of(typeOf(gradient).getLayout(), [](AxisLayout layout) {
          return layout.kind != LayoutKind::Split;
        }))
      return emitOpError("needs reduced floating-point gradients, not ")
             << describe(gradient.getType());
  return expectTensor(*this, "a result", getResult(), {},
                      Float32Type::get(getContext()));
}

LogicalResult ClipScaleOp::verify() {
  for (Value value : {Value(getNorm()), Value(getLimit()), Value(getResult())})
    if (failed(expectTensor(*this, "scalars", value, {},
                            Float32Type::get(getContext()))))
      return failure();
  return success();
}

LogicalResult AdamOp::verify() {
  return verifyUpdate(*this, 6, 2, {same, same, same});
}

LogicalResult SgdOp::verify() { return verifyUpdate(*this, 4, 0, {same}); }

LogicalResult LambOp::verify() {
  return verifyUpdate(*this, 9, 2, {same, same, Shape{1}});
}

int64_t FrozenStepOp::countRanks() {
  return getAxisAttr() ? getMesh(*this).getAxisSize(getAxisAttr()) : 1;
}

Size FrozenStepOp::countOwnBlocks() {
  return ceilDiv(getWeight().getType().getNumElements(),
                 getWidthAttr().getInt() * countRanks());
}

LogicalResult FrozenStepOp::verify() {
  int64_t width = getWidthAttr().getInt();
  ArrayRef<Size> shape = shapeOf(getWeight());
  StringRef rule = getRule();
  if (width == 0 || width % (rule == "qadam" ? 4 : 32) != 0 ||
      shape.size() != 1 || !shape[0].getConstant() || countRanks() == 0)
    return emitOpError(
        "needs flat weights of a fixed size, a width that is a "
        "multiple of 32 (for qadam, of 4), and an axis of the mesh or none");
  SmallVector<std::optional<Shape>> state{same, same};
  if (llvm::is_contained({"adam", "gradient", "sync", "lamb"}, rule))
    state.append({same, Shape{countOwnBlocks() * width}});
  else if (rule != "qadam" && rule != "local")
    return emitOpError("has no rule \"") << rule << "\"";
  if (rule == "sync")
    state.emplace_back(same);
  if (rule == "lamb")
    state.append({same, Shape{1}, Shape{1}});
  return verifyUpdate(*this, 9, state.size(), state);
}

LogicalResult AverageOp::verify() {
  int64_t ranks = getMesh(*this).getAxisSize(getAxisAttr());
  if (!ranks || !isa<FloatType>(elementOf(getInput())))
    return emitOpError("needs floating-point elements and an axis of the mesh");
  if (getPeer() && failed(expectTensor(*this, "a peer", getPeer(), {ranks, 1},
                                       IntegerType::get(getContext(), 64))))
    return failure();
  return expectLike(*this, "a result", getResult(), getInput().getType());
}

} // namespace dsx
