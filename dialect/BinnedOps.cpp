// Verifies the ops of binned sums.

#include "dialect/Ops.h"

#include "mlir/IR/Builders.h"

using namespace mlir;

namespace dsx {

/// Of the operands, and then of the result.
static LogicalResult expectElements(Operation *op, ArrayRef<Type> elements) {
  for (auto [value, element] : llvm::zip(
           llvm::concat<Value>(op->getOperands(), op->getResults()), elements))
    if (failed(expectTensor(op, "a tensor", value, shapeOf(value), element)))
      return failure();
  return success();
}

LogicalResult BinWidthOp::verify() {
  return expectTensor(*this, "a result", getResult(), {},
                      IntegerType::get(getContext(), 32));
}

LogicalResult BinOp::verify() {
  mlir::Builder types(getContext());
  return expectElements(
      *this, {types.getF32Type(), types.getI32Type(), types.getI64Type()});
}

LogicalResult BinnedAddOp::verify() {
  Type sum = IntegerType::get(getContext(), 64);
  return expectElements(*this, {sum, sum, sum});
}

LogicalResult UnbinOp::verify() {
  mlir::Builder types(getContext());
  return expectElements(
      *this, {types.getI64Type(), types.getI32Type(), types.getF32Type()});
}

} // namespace dsx
