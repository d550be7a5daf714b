// The FLOPs of each op that has enough of them to count.

#include "dialect/Ops.h"

#include "dialect/Interfaces.cpp.inc"

using namespace mlir;

namespace dsx {

static Size countElements(Value tensor) {
  return typeOf(tensor).getNumElements();
}

static Size divide(Size size, Size divisor) {
  return Size::apply(Size::Kind::FloorDiv, size,
                     Size::apply(Size::Kind::Max, divisor, 1));
}

/// Each element of `result` is a sum of `terms`, and `groups` share its rows.
static Arithmetic multiply(Value result, Size terms, Size groups = 1) {
  ArrayRef<Size> sides = shapeOf(result).take_back(2);
  return {2,
          {countElements(result), terms},
          {divide(sides[0], groups), sides[1], terms}};
}

Arithmetic MatmulOp::getArithmetic() {
  return multiply(*this, shapeOf(getLhs()).back());
}

Arithmetic ScaledMatmulOp::getArithmetic() {
  return multiply(*this, shapeOf(getLhs()).back());
}

Arithmetic GroupedMatmulOp::getArithmetic() {
  return multiply(*this, shapeOf(getRows()).back(), shapeOf(getWeights())[0]);
}

Arithmetic GroupedMatmulGradOp::getArithmetic() {
  ArrayRef<Size> weights = shapeOf(*this);
  return {2,
          {countElements(getGrad()), weights[1]},
          {weights[1], weights[2], divide(shapeOf(getRows())[0], weights[0])}};
}

template <typename Op>
static Arithmetic attend(Op op, double forwards) {
  ArrayRef<Size> query = shapeOf(op.getQuery()), value = shapeOf(op.getValue());
  if (SizeAttr seen = op.getTypicalKeysAttr())
    return {forwards,
            {product(query.drop_back()), seen.getValue(), query[3] + value[3]},
            {Size::apply(Size::Kind::Min, seen.getValue(), value[2])}};
  return {forwards * (op.getCausal() ? 1 : 2),
          {product(query.drop_back()), value[2], query[3] + value[3]},
          {value[2]}};
}

Arithmetic AttentionOp::getArithmetic() { return attend(*this, 1); }

// It finds the scores again, and has four matmuls of its own.
Arithmetic AttentionGradOp::getArithmetic() { return attend(*this, 2.5); }

/// For each token and head: attention within its chunk, and a read and a write
/// of the state. The delta rule does about half as much again.
template <typename Op>
static Arithmetic scan(Op op, double forwards) {
  Size keys = shapeOf(op.getKey())[3], values = shapeOf(op.getValue())[3];
  Size chunk = op.getChunkAttr().getInt();
  return {forwards * (op.getBeta() ? 3 : 2),
          {product(shapeOf(op.getValue()).drop_back()),
           chunk * (keys + values) + keys * values * 2},
          {chunk, keys, values}};
}

Arithmetic ScanOp::getArithmetic() { return scan(*this, 1); }

Arithmetic ScanGradOp::getArithmetic() { return scan(*this, 2.5); }

Arithmetic AtenOp::getArithmetic() {
  Operation *op = getOperation();
  bool backward = getOp() == "aten::convolution_backward";
  if (op->getNumResults() == 0 || op->getNumOperands() < (backward ? 3 : 2))
    return {};
  Value output = backward ? op->getOperand(0) : op->getResult(0);
  Value weight = op->getOperand(backward ? 2 : 1);
  if (shapeOf(weight).size() < 2 || shapeOf(output).size() < 2)
    return {};
  if (getOp() == "aten::_scaled_mm")
    return multiply(output, shapeOf(weight)[0]);
  if (!backward && getOp() != "aten::convolution")
    return {};
  Size filters = shapeOf(weight)[0];
  Size terms = product(shapeOf(weight).drop_front());
  return {backward ? 4.0 : 2.0,
          {countElements(output), terms},
          {divide(countElements(output), filters), filters, terms}};
}

} // namespace dsx
