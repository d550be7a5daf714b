// Works out the result types of the ops that passes build.

#include "dialect/Builder.h"

using namespace mlir;

namespace dsx {

TensorType deriveType(Type element, ArrayRef<Size> shape, ValueRange operands) {
  TensorType type = TensorType::get(element.getContext(), element, shape, {});
  for (Value operand : operands)
    for (AxisLayout layout : typeOf(operand).getLayout())
      if (type.getLayout(layout.axis).kind != LayoutKind::Varying)
        type = type.withAxis(layout);
  return type;
}

TensorType Builder::mapType(Type element, ValueRange operands) {
  Shape shape;
  // The verifier reports operands that do not broadcast.
  for (Value operand : operands)
    shape = broadcastShapes(shape, shapeOf(operand)).value_or(shape);
  return deriveType(element, shape, operands);
}

Value Builder::constant(double value, TensorType type) {
  return ConstantOp::create(*this, type.withLayout({}), getF64FloatAttr(value));
}

Value Builder::scalar(double value, Value like) {
  return constant(value, typeOf(like).withShape({}));
}

Value Builder::integer(Size value) {
  Attribute number = SizeAttr::get(getContext(), value);
  if (std::optional<int64_t> known = value.getConstant())
    number = getI64IntegerAttr(*known);
  return ConstantOp::create(*this, deriveType(getI64Type(), {}, {}), number);
}

Value Builder::iota(ArrayRef<Size> shape, int64_t dim) {
  Shape line(shape.size(), 1);
  line[dim] = shape[dim];
  return IotaOp::create(*this, deriveType(getI64Type(), line, {}), dim);
}

Value Builder::reduce(StringRef kind, Value input, ArrayRef<int64_t> dims) {
  Shape shape(shapeOf(input));
  for (int64_t dim : dims)
    shape[dim] = 1;
  TensorType type = typeOf(input).withShape(shape);
  // Each rank sums its own piece of a split dimension.
  for (AxisLayout layout : typeOf(input).getLayout())
    if (layout.kind == LayoutKind::Split &&
        llvm::is_contained(dims, layout.dim))
      type = type.withAxis({layout.axis, LayoutKind::Partial});
  return ReduceOp::create(*this, type, input, kind, dims);
}

Value Builder::concat(ValueRange inputs, int64_t dim) {
  Shape shape(shapeOf(inputs.front()));
  for (Value input : inputs.drop_front())
    shape[dim] = shape[dim] + shapeOf(input)[dim];
  TensorType type = deriveType(elementOf(inputs.front()), shape, inputs);
  return ConcatOp::create(*this, type, inputs, dim);
}

Value Builder::cast(Value input, Type element) {
  if (elementOf(input) == element)
    return input;
  return CastOp::create(*this, typeOf(input).withElementType(element), input);
}

Value Builder::broadcast(Value input, ArrayRef<Size> shape) {
  if (shapeOf(input) == shape)
    return input;
  return BroadcastOp::create(*this, typeOf(input).withShape(shape), input);
}

Value Builder::reshape(Value input, ArrayRef<Size> shape) {
  if (shapeOf(input) == shape)
    return input;
  return ReshapeOp::create(*this, typeOf(input).withShape(shape), input);
}

Value Builder::transpose(Value input, ArrayRef<int64_t> permutation) {
  if (llvm::is_sorted(permutation))
    return input;
  Shape shape;
  for (int64_t dim : permutation)
    shape.push_back(shapeOf(input)[dim]);
  return TransposeOp::create(*this, typeOf(input).withShape(shape), input,
                             permutation);
}

Value Builder::slice(Value input, int64_t dim, Size start, Size length) {
  Shape shape(shapeOf(input));
  if (start == 0 && shape[dim] == length)
    return input;
  shape[dim] = length;
  return SliceOp::create(*this, typeOf(input).withShape(shape), input, dim,
                         SizeAttr::get(getContext(), start));
}

Value Builder::reinterpret(Value input, TensorType type) {
  if (auto inner = input.getDefiningOp<ReinterpretOp>())
    input = inner.getInput();
  if (input.getType() == type)
    return input;
  return ReinterpretOp::create(*this, type, input);
}

Value Builder::own(Value input) {
  TensorType type = typeOf(input);
  for (AxisLayout layout : typeOf(input).getLayout())
    type = type.withAxis({layout.axis, LayoutKind::Varying});
  return reinterpret(input, type);
}

Value Builder::pad(Value input, int64_t dim, Size start, Size length,
                   double fill) {
  SmallVector<Value> pieces;
  auto addFiller = [&](Size size) {
    Shape shape(shapeOf(input));
    shape[dim] = size;
    if (size != 0)
      pieces.push_back(constant(fill, typeOf(input).withShape(shape)));
  };
  addFiller(start);
  pieces.push_back(input);
  addFiller(length - start - shapeOf(input)[dim]);
  return pieces.size() == 1 ? input : concat(pieces, dim);
}

std::optional<double> matchConstant(Value value) {
  auto constant = value.getDefiningOp<ConstantOp>();
  if (!constant)
    return std::nullopt;
  if (auto real = dyn_cast<FloatAttr>(constant.getValue()))
    return real.getValueAsDouble();
  if (auto integer = dyn_cast<IntegerAttr>(constant.getValue()))
    return static_cast<double>(integer.getInt());
  return std::nullopt;
}

} // namespace dsx
