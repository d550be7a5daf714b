// Verifiers of the ops in UpdateOps.td.

#include "dialect/Limits.h"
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

template <typename Op>
LogicalResult verifyStateCodes(Op op) {
  Value values = op.getValues(), codes = op.getCodes();
  if (failed(expectRank(op, "blocks", values, 2)))
    return failure();
  if (!isa<Float32Type, Float64Type>(elementOf(values)) ||
      !elementOf(codes).isInteger(8) || shapeOf(codes) != shapeOf(values))
    return op.emitOpError("needs f32 or f64, and a byte for each");
  return expectTensor(op, "exponents", op.getExponents(),
                      {shapeOf(values)[0], 1},
                      Float32Type::get(op.getContext()));
}

/// Whether each is along an axis of its own, and a dimension of its own.
LogicalResult verifyPieces(MuonOp op) {
  Shape shape(op.getShape().begin(), op.getShape().end());
  llvm::SmallDenseSet<int64_t> dims;
  llvm::SmallDenseSet<Attribute> axes;
  for (SplitAttr split : op.getSplitsAttr().getAsRange<SplitAttr>()) {
    if (failed(expectSplit(op, split, shape)))
      return failure();
    bool isFixed =
        split.getRepeats().getConstant() &&
        llvm::all_of(split.getSegments(), [](const Segment &each) {
          return each.count.getConstant() && each.granule.getConstant();
        });
    if (!isFixed || !dims.insert(split.getDim()).second ||
        !axes.insert(split.getAxis()).second ||
        getMesh(op).getAxisSize(split.getAxis()) != split.getRanks())
      return op.emitOpError("cannot have its parameter in pieces of ") << split;
  }
  return success();
}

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

LogicalResult MuonOp::verify() {
  constexpr int64_t mostSteps = 100, longestSide = 1 << 24,
                    mostMatrices = 1 << 14;
  ArrayRef<int64_t> shape = getShape();
  if (shape.size() < 2 || shape.size() > 3 || *llvm::min_element(shape) < 1 ||
      *llvm::max_element(shape) > longestSide ||
      (shape.size() == 3 && shape[0] > mostMatrices))
    return emitOpError("needs the shape of a matrix, or of a stack of them");
  if (getCoefficients().size() != 3 || getSteps() >= mostSteps)
    return emitOpError("needs three coefficients, and fewer steps than ")
           << mostSteps;
  if (shapeOf(getWeight()).size() != 1 ||
      !shapeOf(getWeight())[0].getConstant())
    return emitOpError("needs flat weights of a fixed size");
  auto isCount = [](IntegerAttr number) {
    return number && number.getInt() >= 0 &&
           number.getInt() <= limits::tensorElements >> 8;
  };
  if (getAxisAttr() && !(getMesh(*this).getAxisSize(getAxisAttr()) &&
                         isCount(getOffsetAttr()) && isCount(getSliceAttr())))
    return emitOpError("needs an axis of the mesh, an offset and a slice");
  if (getLocal() && (getAxisAttr() || getSplitsAttr() || getHoldersAttr()))
    return emitOpError("is `local`, so it cannot be in pieces");
  return failure((getSplitsAttr() && failed(verifyPieces(*this))) ||
                 failed(verifyUpdate(*this, 4, 1, {same})));
}

LogicalResult ScaledMatmulOp::verify() {
  int64_t rank = getType().getRank() == 3 ? 3 : 2;
  if (failed(expectRank(*this, "a result", getResult(), rank)) ||
      failed(expectRank(*this, "a left operand", getLhs(), rank)))
    return failure();
  Shape lhs(shapeOf(*this)), rhs = lhs;
  lhs.back() = rhs[rank - 2] = shapeOf(getLhs()).back();
  Type element = elementOf(*this);
  return failure(
      failed(expectTensor(*this, "a left operand", getLhs(), lhs, element)) ||
      failed(expectTensor(*this, "a right operand", getRhs(), rhs, element)) ||
      failed(expectLike(*this, "an addend", getAddend(), getType())));
}

LogicalResult EncodeStateOp::verify() {
  return failure(failed(verifyStateCodes(*this)) ||
                 failed(expectTensor(*this, "a step", getStep(), {1},
                                     Float64Type::get(getContext()))));
}

LogicalResult DecodeStateOp::verify() { return verifyStateCodes(*this); }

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
