// Verifiers of the ops in ScanOps.td.

#include "dialect/Ops.h"

using namespace mlir;

namespace dsx {
namespace {

/// `output` and `last` are those results, or their gradients.
template <typename Op>
LogicalResult verifyScan(Op op, Value output, Value last, Value initial) {
  if (failed(expectRank(op, "keys", op.getKey(), 4)) ||
      failed(expectRank(op, "values", op.getValue(), 4)) ||
      failed(expectRank(op, "decays", op.getDecay(), 4)) ||
      failed(expectRank(op, "states", op.getStates(), 5)))
    return failure();
  ArrayRef<Size> key = shapeOf(op.getKey()), value = shapeOf(op.getValue());
  Type element = elementOf(op.getValue());
  if (!isa<Float32Type, Float64Type>(element) || op.getChunk() == 0)
    return op.emitOpError("needs f32 or f64, and tokens in a chunk");
  Size rows = value[0], tokens = value[1], heads = value[2];
  auto expect = [&](StringRef what, Value tensor, ArrayRef<Size> shape) {
    return !tensor || succeeded(expectTensor(op, what, tensor, shape, element));
  };
  Size decays = shapeOf(op.getDecay())[3] == 1 ? Size(1) : key[3];
  return success(
      expect("keys", op.getKey(), {rows, tokens, key[2], key[3]}) &&
      expect("queries", op.getQuery(), key) &&
      expect("decays", op.getDecay(), {rows, tokens, heads, decays}) &&
      expect("a beta", op.getBeta(), {rows, tokens, heads, 1}) &&
      expect("an output", output, value) &&
      expect("a state", initial, {rows, heads, key[3], value[3]}) &&
      expect("a state", last, shapeOf(initial)) &&
      expect("states", op.getStates(),
             {rows, shapeOf(op.getStates())[1], heads, key[3], value[3]}));
}

template <typename Op>
LogicalResult verifyConvolution(Op op, Value output) {
  if (failed(expectRank(op, "an input", op.getInput(), 3)) ||
      failed(expectRank(op, "a weight", op.getWeight(), 2)))
    return failure();
  constexpr int64_t mostTaps = 16;
  TensorType input = op.getInput().getType();
  ArrayRef<Size> shape = input.getShape();
  int64_t taps = shapeOf(op.getWeight())[1].getConstant().value_or(0);
  if (!isa<FloatType>(input.getElementType()) || taps < 1 || taps > mostTaps)
    return op.emitOpError("needs floats, and a weight of 1 to ")
           << mostTaps << " columns";
  return failure(
      failed(expectTensor(op, "a weight", op.getWeight(), {shape[2], taps},
                          input.getElementType())) ||
      failed(expectLike(op, "an output", output, input)) ||
      (op.getSegments() &&
       failed(expectTensor(op, "segments", op.getSegments(),
                           {shape[0], shape[1], 1},
                           IntegerType::get(op.getContext(), 64)))));
}

LogicalResult expectGradient(Operation *op, Value gradient, Value of) {
  if (!gradient != !of)
    return op->emitOpError("needs a gradient for each operand of the forward");
  return of ? expectLike(op, "a gradient", gradient, typeOf(of)) : success();
}

} // namespace

LogicalResult ScanOp::verify() {
  return verifyScan(*this, getOutput(), getLast(), getInitial());
}

LogicalResult ScanGradOp::verify() {
  return failure(
      failed(verifyScan(*this, getGrad(), getLastGrad(), getInitialGrad())) ||
      failed(expectGradient(*this, getQueryGrad(), getQuery())) ||
      failed(expectGradient(*this, getKeyGrad(), getKey())) ||
      failed(expectGradient(*this, getValueGrad(), getValue())) ||
      failed(expectGradient(*this, getDecayGrad(), getDecay())) ||
      failed(expectGradient(*this, getBetaGrad(), getBeta())));
}

LogicalResult CausalConvOp::verify() {
  return verifyConvolution(*this, getResult());
}

LogicalResult CausalConvGradOp::verify() {
  return failure(failed(verifyConvolution(*this, getGrad())) ||
                 failed(expectGradient(*this, getInputGrad(), getInput())) ||
                 failed(expectGradient(*this, getWeightGrad(), getWeight())));
}

} // namespace dsx
