// Verifiers of the ops in TensorOps.td.

#include "dialect/Ops.h"

using namespace mlir;

namespace dsx {
namespace {

LogicalResult expectReal(Operation *op, Value value) {
  if (!isa<ComplexType>(elementOf(value)))
    return success();
  return op->emitOpError("cannot compute on complex numbers; use dsx.aten");
}

LogicalResult expectDimension(Operation *op, uint64_t dim, Value value) {
  if (dim < shapeOf(value).size())
    return success();
  return op->emitOpError() << "names dimension " << static_cast<int64_t>(dim)
                           << ", which " << describe(value.getType())
                           << " does not have";
}

LogicalResult expectElement(Operation *op, StringRef what, Value value,
                            Type element) {
  return expectTensor(op, what, value, shapeOf(value), element);
}

} // namespace

LogicalResult trait::verifyBroadcast(Operation *op) {
  Shape shape;
  for (Value operand : op->getOperands()) {
    std::optional<Shape> joined = broadcastShapes(shape, shapeOf(operand));
    if (!joined)
      return op->emitOpError()
             << "cannot broadcast " << describe(operand.getType())
             << " against " << describe(typeOf(operand).withShape(shape));
    if (failed(expectReal(op, operand)))
      return failure();
    shape = *joined;
  }
  Value result = op->getResult(0);
  return failure(
      failed(expectReal(op, result)) ||
      failed(expectTensor(op, "a result", result, shape, elementOf(result))));
}

LogicalResult trait::verifyElements(Operation *op, Elements allowed) {
  Type element = elementOf(op->getResult(0));
  for (Value operand : op->getOperands())
    if (failed(expectElement(op, "an operand", operand, element)))
      return failure();
  if (allowed == Elements::Float && !isa<FloatType>(element))
    return op->emitOpError("needs floating-point elements, not ") << element;
  if (allowed == Elements::Integer && !isa<IntegerType>(element))
    return op->emitOpError("needs integer elements, not ") << element;
  return success();
}

LogicalResult trait::verifyComparison(Operation *op) {
  if (failed(expectElement(op, "an operand", op->getOperand(1),
                           elementOf(op->getOperand(0)))))
    return failure();
  return expectElement(op, "a result", op->getResult(0),
                       IntegerType::get(op->getContext(), 1));
}

LogicalResult SelectOp::verify() {
  Type element = getType().getElementType();
  return failure(
      failed(expectElement(*this, "a condition", getCondition(),
                           IntegerType::get(getContext(), 1))) ||
      failed(expectElement(*this, "an operand", getOnTrue(), element)) ||
      failed(expectElement(*this, "an operand", getOnFalse(), element)));
}

LogicalResult ConstantOp::verify() { return expectReal(*this, getResult()); }

LogicalResult LiteralOp::verify() {
  bool real = isa<FloatType>(getType().getElementType());
  if (real != isa<DenseF64ArrayAttr>(getData()))
    return emitOpError("needs an array of ") << (real ? "f64" : "i64");
  int64_t count = cast<DenseArrayAttr>(getData()).size();
  if (getType().getNumElements() != count)
    return emitOpError() << "has " << count << " elements for "
                         << describe(getType());
  return expectReal(*this, getResult());
}

LogicalResult IotaOp::verify() {
  return failure(failed(expectReal(*this, getResult())) ||
                 failed(expectDimension(*this, getDim(), getResult())));
}

LogicalResult RandomOp::verify() {
  return expectElement(*this, "a result", getResult(),
                       Float32Type::get(getContext()));
}

LogicalResult HashOp::verify() {
  return failure(failed(expectElement(*this, "indices", getInput(),
                                      IntegerType::get(getContext(), 64))) ||
                 failed(expectElement(*this, "a result", getResult(),
                                      Float32Type::get(getContext()))));
}

LogicalResult BroadcastOp::verify() {
  if (!broadcastsTo(shapeOf(getInput()), getType().getShape()))
    return emitOpError() << "cannot broadcast "
                         << describe(getInput().getType()) << " to "
                         << describe(getType());
  return expectElement(*this, "a result", getResult(), elementOf(getInput()));
}

LogicalResult ReshapeOp::verify() {
  Size before = getInput().getType().getNumElements();
  Size after = getType().getNumElements();
  // A quotient may be exact for a reason that only the model's guards know.
  auto hasQuotient = [](Size size) {
    return size.str().find("floordiv") != std::string::npos;
  };
  if (before != after && !hasQuotient(before) && !hasQuotient(after))
    return emitOpError() << "turns " << before.str() << " elements into "
                         << after.str();
  return expectElement(*this, "a result", getResult(), elementOf(getInput()));
}

LogicalResult TransposeOp::verify() {
  ArrayRef<Size> input = shapeOf(getInput());
  SmallVector<int64_t> sorted(getPermutation());
  llvm::sort(sorted);
  if (!llvm::equal(sorted, llvm::seq(getInput().getType().getRank())))
    return emitOpError("needs a permutation of ")
           << input.size() << " dimensions";
  Shape shape;
  for (int64_t dim : getPermutation())
    shape.push_back(input[dim]);
  return expectTensor(*this, "a result", getResult(), shape,
                      elementOf(getInput()));
}

LogicalResult SliceOp::verify() {
  if (failed(expectDimension(*this, getDim(), getInput())) ||
      failed(expectDimension(*this, getDim(), getResult())))
    return failure();
  Shape shape(shapeOf(getInput()));
  Size start = getStart().getValue();
  Size length = getType().getShape()[getDim()];
  if (start.getConstant().value_or(0) < 0 ||
      (shape[getDim()] - start - length).getConstant().value_or(0) < 0)
    return emitOpError() << "takes " << length.str() << " elements from "
                         << start.str() << " on, of " << shape[getDim()].str();
  shape[getDim()] = length;
  return expectTensor(*this, "a result", getResult(), shape,
                      elementOf(getInput()));
}

LogicalResult ReinterpretOp::verify() {
  TensorType from = getInput().getType(), to = getType();
  auto inBytes = [](TensorType type) {
    Shape shape(type.getShape());
    if (shape.empty())
      shape.push_back(1);
    shape.back() = shape.back() * type.getElementBytes();
    return shape;
  };
  if (from.getRank() != to.getRank() || inBytes(from) != inBytes(to))
    return emitOpError() << "cannot read " << describe(from) << " as "
                         << describe(to);
  return success();
}

LogicalResult ConcatOp::verify() {
  if (getInputs().empty())
    return emitOpError("needs an operand");
  if (failed(expectDimension(*this, getDim(), getResult())))
    return failure();
  Shape shape(getType().getShape());
  Type element = getType().getElementType();
  Size total = 0;
  for (Value input : getInputs()) {
    if (failed(expectDimension(*this, getDim(), input)))
      return failure();
    shape[getDim()] = shapeOf(input)[getDim()];
    total = total + shape[getDim()];
    if (failed(expectTensor(*this, "an operand", input, shape, element)))
      return failure();
  }
  shape[getDim()] = total;
  return expectTensor(*this, "a result", getResult(), shape, element);
}

LogicalResult PartialSumsOp::verify() {
  if (failed(expectRank(*this, "a result", getResult(), 2)))
    return failure();
  ArrayRef<Size> input = shapeOf(getInput());
  if (input.empty() || input.back() != getColumns() || getColumns() < 2 ||
      getColumns() > mostColumns || !elementOf(getInput()).isF32() ||
      !getType().getElementType().isF32())
    return emitOpError() << "cannot sum " << describe(getInput().getType())
                         << " into " << describe(getType());
  return success();
}

LogicalResult TakeOp::verify() {
  if (failed(expectRank(*this, "a table", getTable(), 2)))
    return failure();
  Shape shape(shapeOf(getRows()));
  Size width = shapeOf(getTable())[1];
  if (shape.empty() || shape.back() != 1 ||
      !elementOf(getRows()).isInteger(64) ||
      width.getConstant().value_or(0) < 2)
    return emitOpError() << "cannot take " << describe(getRows().getType())
                         << " of " << describe(getTable().getType());
  shape.back() = width;
  return expectTensor(*this, "a result", getResult(), shape,
                      elementOf(getTable()));
}

LogicalResult ReduceOp::verify() {
  bool isBinned =
      getKind() == "binned" && elementOf(getInput()).isSignlessInteger(64);
  if (!isBinned && !llvm::is_contained({"sum", "max", "min"}, getKind()))
    return emitOpError("has kind \"")
           << getKind() << "\"; expected sum, max or min, or for i64 binned";
  Shape shape(shapeOf(getInput()));
  int64_t previous = -1;
  for (int64_t dim : getDims()) {
    if (failed(expectDimension(*this, dim, getInput())))
      return failure();
    if (dim <= previous)
      return emitOpError("needs dims in rising order");
    previous = dim;
    shape[dim] = 1;
  }
  return failure(failed(expectReal(*this, getInput())) ||
                 failed(expectTensor(*this, "a result", getResult(), shape,
                                     elementOf(getInput()))));
}

} // namespace dsx
