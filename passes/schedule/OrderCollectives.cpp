// Records the order in which buckets are used, or follows an earlier program's.

#include "passes/Passes.h"
#include "passes/analysis/WeightGathers.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_ORDERCOLLECTIVES
#include "passes/Passes.h.inc"

namespace {

/// A point where a function needs the other ranks for a bucket.
struct Turn {
  /// The dsx.wait of a gather, or the dsx.pack of a reduction.
  Operation *op;
  StringRef bucket;
  TurnKind kind;
};

/// The turns of @forward or @backward, in order.
SmallVector<Turn> listTurns(FuncOp function) {
  TurnKind gather = function.getKind() == "backward" ? TurnKind::BackwardGather
                                                     : TurnKind::ForwardGather;
  SmallVector<Turn> turns;
  for (Operation &op : *function.getBody()) {
    if (auto pack = dyn_cast<PackOp>(op))
      turns.push_back({pack, pack.getTarget(), TurnKind::Reduction});
    auto wait = dyn_cast<WaitOp>(op);
    Operation *source = wait ? wait.getToken().getDefiningOp() : nullptr;
    if (ReadOp read = findGatheredRead(source))
      source = read;
    if (isa_and_present<ReadOp, RefreshOp>(source))
      turns.push_back(
          {wait, source->getAttrOfType<FlatSymbolRefAttr>("target").getValue(),
           gather});
  }
  return turns;
}

/// The collective that a turn starts with, or its dsx.pack.
Operation *findStart(const Turn &turn) {
  auto wait = dyn_cast<WaitOp>(turn.op);
  return wait ? wait.getToken().getDefiningOp() : turn.op;
}

/// Moves a turn before `position`, with all that it needs from later on.
void hoist(const Turn &turn, Operation *position) {
  llvm::SetVector<Operation *> needed;
  needed.insert(turn.op);
  // A reduction is all that follows from its pack.
  for (size_t next = 0; isa<PackOp>(turn.op) && next < needed.size(); ++next)
    needed.insert_range(needed[next]->getUsers());
  for (size_t next = 0; next < needed.size(); ++next)
    for (Value operand : needed[next]->getOperands())
      if (!operand.getDefiningOp()->isBeforeInBlock(position))
        needed.insert(operand.getDefiningOp());
  // The turn that stands there has to come first after all.
  if (needed.contains(position))
    return;
  SmallVector<Operation *> ops = llvm::to_vector(needed);
  llvm::sort(ops,
             [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); });
  for (Operation *op : ops)
    op->moveBefore(position);
}

void followTurns(FuncOp function, SymbolTable &symbols) {
  SmallVector<std::pair<int64_t, Turn>> due;
  for (const Turn &turn : listTurns(function)) {
    auto bucket = symbols.lookup<BucketOp>(turn.bucket);
    size_t slot = findTurnSlot(bucket, function, turn.kind);
    if (auto numbers = bucket.getTurns(); numbers && (*numbers)[slot] >= 0)
      due.emplace_back((*numbers)[slot], turn);
  }
  llvm::sort(due, llvm::less_first());
  for (auto [index, entry] : llvm::enumerate(due)) {
    Operation *own = findStart(entry.second), *first = own;
    for (const auto &[number, later] : ArrayRef(due).drop_front(index))
      if (findStart(later)->isBeforeInBlock(first))
        first = findStart(later);
    if (first != own)
      hoist(entry.second, first);
  }
}

void recordTurns(FuncOp function, SymbolTable &symbols) {
  for (auto [number, turn] : llvm::enumerate(listTurns(function))) {
    auto bucket = symbols.lookup<BucketOp>(turn.bucket);
    if (bucket.getFixed())
      continue;
    SmallVector<int64_t> numbers(
        turnsInStage *
            (bucket.getStagesAttr() ? bucket.getStagesAttr().size() : 1),
        -1);
    if (std::optional<ArrayRef<int64_t>> earlier = bucket.getTurns())
      numbers.assign(*earlier);
    numbers[findTurnSlot(bucket, function, turn.kind)] =
        static_cast<int64_t>(number);
    bucket.setTurns(numbers);
  }
}

struct OrderCollectivesPass : impl::OrderCollectivesBase<OrderCollectivesPass> {
  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    for (FuncOp function : getOperation().getOps<FuncOp>()) {
      followTurns(function, symbols);
      recordTurns(function, symbols);
    }
  }
};

} // namespace
} // namespace dsx
