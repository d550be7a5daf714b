// The order of ops in a block that is being changed.

#pragma once

#include "mlir/IR/Operation.h"
#include "llvm/ADT/SetVector.h"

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

/// Compares distant ops at once, as long as all moves go through it. A moved op
/// shares its new neighbour's number, and only ops of one number are walked.
class BlockOrder {
public:
  explicit BlockOrder(mlir::Block &block) {
    for (auto [number, op] : llvm::enumerate(block))
      numbers[&op] = number;
  }

  bool comesBefore(mlir::Operation *op, mlir::Operation *other) const {
    size_t own = numbers.at(op);
    size_t theirs = numbers.at(other);
    return own == theirs ? dsx::comesBefore(op, other) : own < theirs;
  }

  void moveBefore(mlir::Operation *op, mlir::Operation *neighbour) {
    op->moveBefore(neighbour);
    numbers.insert_or_assign(op, numbers.lookup(neighbour));
  }

  void moveAfter(mlir::Operation *op, mlir::Operation *neighbour) {
    op->moveAfter(neighbour);
    numbers.insert_or_assign(op, numbers.lookup(neighbour));
  }

private:
  llvm::DenseMap<mlir::Operation *, size_t> numbers;
};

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

/// Moves `op` down to before `position`, or to the end if that is null, with
/// the ops on the way that need it.
inline void sinkWithUsers(mlir::Operation *op, mlir::Operation *position) {
  llvm::SetVector<mlir::Operation *> moved;
  moved.insert(op);
  mlir::Block *block = op->getBlock();
  for (; op != position; op = op->getNextNode())
    if (llvm::any_of(op->getOperands(), [&](mlir::Value operand) {
          return moved.contains(operand.getDefiningOp());
        }))
      moved.insert(op);
  for (mlir::Operation *each : moved)
    each->moveBefore(block, position ? position->getIterator() : block->end());
}

} // namespace dsx
