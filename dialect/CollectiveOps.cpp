// Verifiers of collectives. Each takes one layout to another, which is what
// makes a missing or doubled reduction a type error.

#include "dialect/Ops.h"

using namespace mlir;

namespace dsx {
namespace {

template <typename Op>
LogicalResult verifyCollective(Op op, LayoutKind from, LayoutKind to) {
  StringAttr axis = op.getAxisAttr();
  int64_t ranks = countRanks(op);
  if (!ranks)
    return op.emitOpError() << "names axis " << axis << ", which the mesh "
                            << getMesh(op) << " does not have";
  if (op.getActivation())
    return verifyResharding(op, op->template getAttrOfType<SplitAttr>("from"),
                            op->template getAttrOfType<SplitAttr>("to"),
                            op.getType().getPayload());
  if (op->hasAttr("from") || op->hasAttr("to"))
    return op.emitOpError("has a split, so it must be of an `activation`");
  TensorType input = op.getInput().getType();
  bool splits = from == LayoutKind::Split || to == LayoutKind::Split;
  if (splits && input.getRank() == 0)
    return op.emitOpError("needs a tensor with a dimension to split");
  if (TensorType wanted = input.withAxis({axis, from}); input != wanted)
    return op.emitOpError() << "needs an operand of type " << describe(wanted)
                            << ", not " << describe(input);

  Shape shape(input.getShape());
  if (from == LayoutKind::Split)
    shape[0] = shape[0] * ranks;
  if (to == LayoutKind::Split) {
    if (Size::apply(Size::Kind::Mod, shape[0], ranks) != 0)
      return op.emitOpError() << "cannot split " << shape[0].str()
                              << " rows evenly over " << ranks << " ranks";
    shape[0] = ceilDiv(shape[0], ranks);
  }
  TensorType result = input.withShape(shape).withAxis({axis, to});
  if (op.getType().getPayload() != result)
    return op.emitOpError() << "yields " << describe(result) << ", not "
                            << describe(op.getType().getPayload());
  return success();
}

} // namespace

int64_t countRanks(Operation *collective) {
  int64_t ranks =
      getMesh(collective)
          .getAxisSize(collective->getAttrOfType<StringAttr>("axis"));
  auto among = collective->getAttrOfType<DenseI64ArrayAttr>("among");
  return among ? std::min(ranks, among.size()) : ranks;
}

LogicalResult AllGatherOp::verify() {
  return verifyCollective(*this, LayoutKind::Split, LayoutKind::Replicated);
}

LogicalResult AllReduceOp::verify() {
  return verifyCollective(*this, LayoutKind::Partial, LayoutKind::Replicated);
}

LogicalResult ReduceScatterOp::verify() {
  return verifyCollective(*this, LayoutKind::Partial, LayoutKind::Split);
}

LogicalResult ReplicateOp::verify() {
  // Types do not show that a value was computed from a rank's own sizes.
  LayoutKind from = getInput().getType().getLayout(getAxisAttr()).kind;
  return verifyCollective(
      *this, from == LayoutKind::Replicated ? from : LayoutKind::Varying,
      LayoutKind::Replicated);
}

LogicalResult AllToAllOp::verify() {
  TensorType result = getType().getPayload();
  if (getCounts().empty() && getFromAttr() && getToAttr())
    return verifyResharding(*this, getFromAttr(), getToAttr(), result);
  if (getCounts().size() == 3 && !getFromAttr() && !getToAttr())
    return verifyMigration(*this, result);
  int64_t ranks = countRanks(*this);
  if (getCounts().empty() && !getFromAttr() && !getToAttr() && ranks > 0 &&
      result == getInput().getType() && result.getRank() > 0 &&
      result.getShape()[0] == ranks)
    return success();
  return emitOpError("needs two splits, the operands of dsx.migrate, or an "
                     "entry for each rank");
}

LogicalResult WaitOp::verify() {
  TensorType payload = getToken().getType().getPayload();
  if (getType() != payload)
    return emitOpError() << "yields " << describe(payload) << ", not "
                         << describe(getType());
  return success();
}

} // namespace dsx
