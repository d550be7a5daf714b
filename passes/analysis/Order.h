// The order of ops in a block that is being changed.

#pragma once

#include "mlir/IR/Operation.h"

namespace dsx {

/// As Operation::isBeforeInBlock, in a time that grows with the ops' distance.
/// MLIR numbers the whole block again after a move or a few insertions, which
/// makes a pass that asks after each of its changes quadratic.
inline bool comesBefore(mlir::Operation *op, mlir::Operation *other) {
  for (mlir::Operation *own = op, *theirs = other; theirs != op;) {
    own = own->getNextNode();
    theirs = theirs->getNextNode();
    if (!own)
      return false;
    if (own == other || !theirs)
      return true;
  }
  return false;
}

inline void sortByPlace(llvm::MutableArrayRef<mlir::Operation *> ops) {
  llvm::sort(ops, comesBefore);
}

/// Moves `op` up to before `position`, with the ops that make its operands.
inline void hoistWithOperands(mlir::Operation *op, mlir::Operation *position) {
  if (!comesBefore(position, op))
    return;
  op->moveBefore(position);
  for (mlir::Value operand : op->getOperands())
    hoistWithOperands(operand.getDefiningOp(), op);
}

} // namespace dsx
