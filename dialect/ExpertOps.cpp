// Verifiers of the ops in ExpertOps.td.

#include "dialect/Ops.h"

using namespace mlir;

namespace dsx {
namespace {

LogicalResult expectIndices(Operation *op, StringRef what, Value value,
                            int64_t rank) {
  return failure(failed(expectRank(op, what, value, rank)) ||
                 failed(expectTensor(op, what, value, shapeOf(value),
                                     IntegerType::get(op->getContext(), 64))));
}

template <typename Op>
LogicalResult verifySorting(Op op) {
  return failure(
      failed(expectRank(op, "rows", op.getRows(), 2)) ||
      failed(expectTensor(op, "an order", op.getOrder(),
                          {shapeOf(op.getRows())[0]},
                          IntegerType::get(op.getContext(), 64))) ||
      failed(expectLike(op, "a result", op, op.getRows().getType())));
}

template <typename Op>
LogicalResult verifyGrouped(Op op, Value weights, Value results) {
  if (failed(expectRank(op, "rows", op.getRows(), 2)) ||
      failed(expectRank(op, "results", results, 2)) ||
      failed(expectIndices(op, "counts", op.getCounts(), 1)))
    return failure();
  ArrayRef<Size> rows = shapeOf(op.getRows());
  Size experts = shapeOf(op.getCounts())[0], width = shapeOf(results)[1];
  Type element = elementOf(op.getRows());
  return failure(
      failed(expectTensor(op, "weights", weights, {experts, rows[1], width},
                          element)) ||
      failed(expectTensor(op, "results", results, {rows[0], width}, element)));
}

} // namespace

LogicalResult RouteOp::verify() {
  return failure(
      failed(expectIndices(*this, "experts", getExperts(), 1)) ||
      failed(expectIndices(*this, "counts", getCounts(), 1)) ||
      failed(expectLike(*this, "an order", getOrder(), typeOf(getExperts()))));
}

LogicalResult DispatchOp::verify() { return verifySorting(*this); }

LogicalResult CombineOp::verify() { return verifySorting(*this); }

LogicalResult GroupedMatmulOp::verify() {
  return verifyGrouped(*this, getWeights(), getResult());
}

LogicalResult GroupedMatmulGradOp::verify() {
  return verifyGrouped(*this, getResult(), getGrad());
}

LogicalResult MeasureOp::verify() {
  if (failed(expectIndices(*this, "counts", getCounts(), 2)) ||
      failed(expectIndices(*this, "a result", getResult(), 1)))
    return failure();
  if (!shapeOf(getResult())[0].findMeasured())
    return emitOpError("needs a result of a measured length");
  return success();
}

} // namespace dsx
