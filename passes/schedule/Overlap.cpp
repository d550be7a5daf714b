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

void prefetchGathers(FuncOp function, SymbolTable &symbols, int64_t depth) {
  SmallVector<Operation *> waits;
  for (WaitOp wait : llvm::to_vector(function.getOps<WaitOp>())) {
    Operation *gather = wait.getToken().getDefiningOp();
    if (!gathersWeights(gather))
      continue;
    // The first ones start with the function, and all keep their order.
    Operation *position = &function.getBody()->front();
    if (std::ssize(waits) >= depth)
      position = waits.end()[-depth]->getNextNode();
    if (!waits.empty())
      if (Operation *before = waits.back()->getOperand(0).getDefiningOp();
          !comesBefore(before, position))
        position = before->getNextNode();
    if (!isLate(gather, symbols))
      hoistWithOperands(gather, position);
    waits.push_back(wait);
  }
}

/// Moves `wait`, and the ops that need its result, to just after `depth`
/// more buckets of gradients are complete. A second reduction of the same
/// bucket then starts there, and is awaited later in its turn.
void delay(WaitOp wait, int64_t depth) {
  Operation *position = wait->getNextNode();
  for (int64_t packs = 0; position && packs < depth;
       position = position->getNextNode())
    packs += isa<PackOp, DeferredOp>(position) ? 1 : 0;
  sinkWithUsers(wait, position);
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
  using Base::Base;

  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    bool isTight =
        llvm::any_of(getOperation().getOps<BucketOp>(),
                     [](BucketOp bucket) { return bucket.getLate(); });
    int64_t ahead = isTight ? 1 : std::max<int64_t>(depth, 1);
    for (FuncOp function : getOperation().getOps<FuncOp>()) {
      if (function.getKind() == "update")
        sortByWaits(function);
      prefetchGathers(function, symbols, ahead);
      for (WaitOp wait : llvm::to_vector(function.getOps<WaitOp>()))
        if (function.getKind() != "reduce" &&
            isa_and_present<PackOp, DeferredOp>(findCarriedBucket(wait)))
          delay(wait, ahead);
    }
  }
};

} // namespace
} // namespace dsx
