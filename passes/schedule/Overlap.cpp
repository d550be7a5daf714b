// Starts gathers early and awaits reductions late.

#include "passes/Passes.h"
#include "passes/analysis/Order.h"
#include "passes/analysis/WeightGathers.h"

#include <map>

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_OVERLAP
#include "passes/Passes.h.inc"

namespace {

/// Whether `op` gathers weights, which no computation has to come before.
bool gathersWeights(Operation *op) {
  if (!isa<AllGatherOp>(op) || op->hasAttr("activation"))
    return isa<RefreshOp>(op);
  do
    op = op->getOperand(0).getDefiningOp();
  while (isa<CastOp, ReinterpretOp>(op));
  return isa<ReadOp, StaleOp, SavedOp>(op);
}

bool isLate(Operation *gather, SymbolTable &symbols) {
  Operation *read = findCarriedBucket(gather);
  return read &&
         symbols
             .lookup<BucketOp>(
                 read->getAttrOfType<FlatSymbolRefAttr>("target").getAttr())
             .getLate();
}

void prefetchGathers(FuncOp function, SymbolTable &symbols) {
  Operation *previous = nullptr;
  for (WaitOp wait : llvm::to_vector(function.getOps<WaitOp>())) {
    Operation *gather = wait.getToken().getDefiningOp();
    if (!gathersWeights(gather))
      continue;
    // The first one starts with the function.
    Operation *position =
        previous ? previous->getNextNode() : &function.getBody()->front();
    if (!isLate(gather, symbols))
      hoistWithOperands(gather, position);
    previous = wait;
  }
}

/// Moves `wait`, and the ops that need its result, to just after the next
/// bucket of gradients is complete. A second reduction of the same bucket then
/// starts there, and is awaited a bucket later in its turn.
void delay(WaitOp wait) {
  llvm::SetVector<Operation *> moved;
  moved.insert(wait);
  Block::iterator end = wait->getBlock()->end();
  Block::iterator position = std::next(wait->getIterator());
  for (bool packed = false; position != end && !packed; ++position) {
    packed = isa<PackOp>(*position);
    if (llvm::any_of(position->getOperands(), [&](Value operand) {
          return moved.contains(operand.getDefiningOp());
        }))
      moved.insert(&*position);
  }
  for (Operation *op : moved)
    op->moveBefore(wait->getBlock(), position);
}

/// Starts all the collectives that can be, before it waits for any.
void sortByWaits(FuncOp function) {
  DenseMap<Operation *, int64_t> waits;
  std::multimap<int64_t, Operation *> order;
  for (Operation &op : *function.getBody()) {
    int64_t before = 0;
    for (Value operand : op.getOperands())
      before = std::max(before, waits.lookup(operand.getDefiningOp()));
    waits[&op] = before + (isa<WaitOp>(op) ? 1 : 0);
    order.emplace(waits[&op], &op);
  }
  for (Operation *op : llvm::make_second_range(order))
    op->moveBefore(function.getBody(), function.getBody()->end());
}

struct OverlapPass : impl::OverlapBase<OverlapPass> {
  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    for (FuncOp function : getOperation().getOps<FuncOp>()) {
      if (function.getKind() == "update")
        sortByWaits(function);
      prefetchGathers(function, symbols);
      for (WaitOp wait : llvm::to_vector(function.getOps<WaitOp>()))
        if (isa_and_present<PackOp>(findCarriedBucket(wait)))
          delay(wait);
    }
  }
};

} // namespace
} // namespace dsx
