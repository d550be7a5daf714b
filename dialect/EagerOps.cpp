// Verifies the ops of graph breaks.

#include "dialect/Ops.h"

using namespace mlir;

namespace dsx {

template <typename Op>
static LogicalResult verifyEager(Op op) {
  if (op.getIndex() > INT32_MAX)
    return op.emitOpError("has an index out of range");
  if (op.getWeights() > op.getInputs().size())
    return op.emitOpError() << "has " << op.getWeights() << " weights among "
                            << op.getInputs().size() << " operands";
  return expectRank(op, "a ticket", op.getTicket(), 0);
}

LogicalResult EagerOp::verify() { return verifyEager(*this); }

LogicalResult EagerGradOp::verify() { return verifyEager(*this); }

bool hasOwnEffects(Operation *op) {
  auto aten = dyn_cast<AtenOp>(op);
  return aten ? aten.getEffectsAttr() != nullptr
              : isa<EagerOp, EagerGradOp>(op);
}

} // namespace dsx
