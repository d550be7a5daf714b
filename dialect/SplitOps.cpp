// Verifiers of the ops in SplitOps.td, which their collectives share.

#include "dialect/Ops.h"

using namespace mlir;

namespace dsx {

LogicalResult expectSplit(Operation *op, SplitAttr split,
                          ArrayRef<Size> whole) {
  if (split.getDim() < std::ssize(whole) &&
      ArrayRef(split.getWhole(whole)) == whole)
    return success();
  InFlightDiagnostic error = op->emitOpError("cannot apply ");
  error << split << " to a shape of [";
  llvm::interleaveComma(whole, error, [&](Size size) { error << size.str(); });
  return error << "]";
}

LogicalResult verifyResharding(Operation *op, SplitAttr from, SplitAttr to,
                               TensorType result) {
  Value input = op->getOperand(0);
  auto axis = op->getAttrOfType<StringAttr>("axis");
  for (SplitAttr split : {from, to})
    if (split &&
        (split.getDim() >= typeOf(input).getRank() || split.getAxis() != axis ||
         split.getRanks() != getMesh(op).getAxisSize(axis)))
      return op->emitOpError()
             << "cannot apply " << split << " to " << describe(input.getType())
             << " along " << axis << " of the mesh " << getMesh(op);
  if (from && to && from.getDim() == to.getDim())
    return op->emitOpError("needs splits of two different dimensions");
  Shape whole = from ? from.getWhole(shapeOf(input)) : Shape(shapeOf(input));
  if (to && failed(expectSplit(op, to, whole)))
    return failure();
  auto getPiece = [&](SplitAttr split) {
    return split ? split.getPiece(whole, split.getOwnPlace()) : whole;
  };
  TensorType expected = result.withShape(getPiece(to));
  if (result != expected)
    return op->emitOpError()
           << "yields " << describe(expected) << ", not " << describe(result);
  return expectTensor(op, "an operand", input, getPiece(from),
                      result.getElementType());
}

LogicalResult verifyMigration(Operation *op, TensorType result) {
  Value rows = op->getOperand(0), sent = op->getOperand(1);
  if (failed(expectRank(op, "rows", rows, 2)) ||
      failed(expectRank(op, "counts", sent, 2)))
    return failure();
  if (result.getRank() != 2)
    return op->emitOpError("yields rows, not ") << describe(result);
  Size ranks = getMesh(op).getAxisSize(op->getAttrOfType<StringAttr>("axis"));
  for (Value counts : op->getOperands().slice(1, 2))
    if (failed(expectTensor(op, "counts", counts, {ranks, shapeOf(sent)[1]},
                            IntegerType::get(op->getContext(), 64))))
      return failure();
  return expectTensor(op, "rows", rows,
                      {shapeOf(rows)[0], result.getShape()[1]},
                      result.getElementType());
}

LogicalResult PinOp::verify() {
  return failure(
      failed(expectSplit(*this, getSplit(), shapeOf(getInput()))) ||
      failed(expectLike(*this, "a result", *this, getInput().getType())));
}

LogicalResult ReshardOp::verify() {
  if (getSums() ? getFromAttr() != nullptr : !getFromAttr() && getToAttr())
    return emitOpError("takes a piece or a pending sum to a piece, not both or "
                       "neither");
  return verifyResharding(*this, getFromAttr(), getToAttr(), getType());
}

LogicalResult MigrateOp::verify() { return verifyMigration(*this, getType()); }

} // namespace dsx
