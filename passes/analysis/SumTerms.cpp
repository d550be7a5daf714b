// Finds all the terms first, since undoing an addition changes who uses what.

#include "passes/analysis/SumTerms.h"

using namespace mlir;

namespace dsx {

SmallVector<SumTerm> takeTerms(OpOperand &use) {
  SmallVector<SumTerm> terms;
  SmallVector<Operation *> sums;
  SmallVector<Value> pending{use.get()};
  while (!pending.empty()) {
    Value value = pending.pop_back_val();
    Operation *op = value.getDefiningOp();
    // These take what they add to as an optional third operand.
    bool accumulates = isa<MatmulOp, EmbeddingGradOp>(op);
    ValueRange parts = op->getOperands().drop_front(accumulates ? 2 : 0);
    bool isSum = value.hasOneUse() && (accumulates || isa<AddOp>(op)) &&
                 !parts.empty() && llvm::all_of(parts, [&](Value part) {
                   return shapeOf(part) == shapeOf(value);
                 });
    if (isSum) {
      sums.push_back(op);
      llvm::append_range(pending, parts);
    }
    if (!isSum || accumulates)
      terms.push_back({value, value.hasOneUse()});
  }

  use.set(terms.front().value);
  for (Operation *op : sums) {
    if (isa<AddOp>(op))
      op->erase();
    else
      op->eraseOperand(2);
  }
  llvm::sort(terms, [](const SumTerm &lhs, const SumTerm &rhs) {
    return lhs.value.getDefiningOp()->isBeforeInBlock(
        rhs.value.getDefiningOp());
  });
  return terms;
}

} // namespace dsx
