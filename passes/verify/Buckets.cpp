// Buckets of one size have one type, so these checks follow the values.

#include "passes/verify/Buckets.h"

#include "passes/analysis/WeightGathers.h"

using namespace mlir;

namespace dsx {
namespace {

FlatSymbolRefAttr getTarget(Operation *op) {
  return op->getAttrOfType<FlatSymbolRefAttr>("target");
}

BucketOp findBucket(Operation *op, SymbolTable &symbols) {
  return symbols.lookup<BucketOp>(getTarget(op).getAttr());
}

/// The bucket that all of a value comes from, or null if that is not plain, as
/// after a codec.
BucketOp findSource(Value value, SymbolTable &symbols) {
  Operation *op = value.getDefiningOp();
  while (isa<WaitOp, CastOp, ReinterpretOp, ReshapeOp, TransposeOp, DeferOp,
             AllGatherOp, AllReduceOp, ReduceScatterOp, CallBackOp>(op))
    op = op->getOperand(0).getDefiningOp();
  return isa<ReadOp, RefreshOp, StaleOp, StoreOp, PackOp, DeferredOp>(op)
             ? findBucket(op, symbols)
             : nullptr;
}

LogicalResult verifySources(FuncOp function, SymbolTable &symbols) {
  for (Operation &op : *function.getBody()) {
    if (!isa<UnpackOp, StoreOp, DeferOp, CallBackOp, AccumulateOp>(op))
      continue;
    BucketOp source = findSource(op.getOperand(0), symbols);
    auto unpack = dyn_cast<UnpackOp>(op);
    if (source && (unpack ? source.findOffset(unpack.getTargetAttr()) !=
                                unpack.getOffsetAttr().getInt()
                          : source != findBucket(&op, symbols)))
      return op.emitOpError()
             << "is for " << getTarget(&op)
             << ", but takes other elements, from @" << source.getSymName();
  }
  return success();
}

LogicalResult verifyGradients(FuncOp function) {
  DenseSet<Attribute> accumulated, summed;
  bool isBinned = isReproducible(function);
  int64_t ranks =
      isBinned || function->getParentOp()->hasAttr(localGradientsAttrName)
          ? 1
          : getMesh(function).getNumDataRanks();
  double average = 1.0 / static_cast<double>(ranks);
  for (AccumulateOp op : function.getOps<AccumulateOp>()) {
    if (!accumulated.insert(op.getTargetAttr()).second)
      return op.emitOpError("adds to its bucket a second time");
    if (op.getScale().convertToDouble() != average)
      return op.emitOpError() << "must scale by 1/" << ranks;
  }
  for (AccumulateLocalOp op : function.getOps<AccumulateLocalOp>())
    summed.insert(op.getTargetAttr());
  for (Operation &op : *function.getBody()) {
    if (isBinned && isa<AllReduceOp, ReduceScatterOp>(op) &&
        isa<FloatType>(elementOf(op.getOperand(0))))
      return op.emitOpError("adds floats in the transport's own order, which "
                            "is not reproducible");
    if (isa<PackOp, DeferredOp>(op) && !accumulated.contains(getTarget(&op)) &&
        (!isBinned || op.use_empty()))
      return op.emitOpError(isa<PackOp>(op) ? "packs" : "takes")
             << " gradients that are never accumulated";
    if (isa<AccumulatedOp>(op) && !summed.contains(getTarget(&op)))
      return op.emitOpError("starts a sum that is never accumulated");
  }
  return success();
}

/// The bucket whose whole weights are up to date after `op`, or null.
FlatSymbolRefAttr findRefreshed(Operation *op) {
  if (auto wait = dyn_cast<WaitOp>(op))
    if (auto refresh = wait.getToken().getDefiningOp<RefreshOp>())
      return refresh.getTargetAttr();
  return isa<StoreOp>(op) ? getTarget(op) : nullptr;
}

LogicalResult verifyFreshness(FuncOp function, SymbolTable &symbols) {
  DenseSet<Attribute> fresh;
  auto forward = symbols.lookup<FuncOp>(function.nameSibling("forward"));
  if (forward && forward != function)
    for (Operation &op : *forward.getBody())
      if (FlatSymbolRefAttr bucket = findRefreshed(&op))
        fresh.insert(bucket);
  for (Operation &op : *function.getBody()) {
    if (isa<RefreshOp>(op))
      fresh.erase(getTarget(&op));
    if (FlatSymbolRefAttr bucket = findRefreshed(&op))
      fresh.insert(bucket);
    auto read = dyn_cast<ReadOp>(op);
    if (read && !fresh.contains(read.getTargetAttr()) &&
        shapeOf(read) != findBucket(read, symbols).getType().getShape())
      return read.emitOpError() << "takes all of " << read.getTargetAttr()
                                << " before a refresh of it has been awaited";
  }
  return success();
}

/// A rank that compiles again alone follows the `turns`, and must meet the
/// others. Those of a `fixed` bucket come from another graph, and ranks compare
/// their collectives in that case.
LogicalResult verifyTurns(FuncOp function, SymbolTable &symbols) {
  bool isBackward = function.getKind() == "backward";
  if (!isBackward && function.getKind() != "forward")
    return success();
  int64_t later = INT64_MAX;
  DenseSet<Operation *> seen;
  // A bucket that is gathered twice has the turn of the last.
  for (Operation &op : llvm::reverse(*function.getBody())) {
    Operation *source = isa<RefreshOp>(op) ? &op : findGatheredRead(&op);
    BucketOp bucket = source ? findBucket(source, symbols) : nullptr;
    if (!bucket || bucket.getFixed() || !seen.insert(bucket).second)
      continue;
    ArrayRef<int64_t> turns = bucket.getTurns().value_or(ArrayRef<int64_t>());
    size_t slot = findTurnSlot(bucket, function,
                               isBackward ? TurnKind::BackwardGather
                                          : TurnKind::ForwardGather);
    if (slot >= turns.size() || turns[slot] < 0)
      continue;
    if (turns[slot] > later)
      return op.emitOpError()
             << "gathers @" << bucket.getSymName() << " in turn " << turns[slot]
             << ", before turn " << later;
    later = turns[slot];
  }
  return success();
}

} // namespace

LogicalResult verifyBucketUses(FuncOp function, SymbolTable &symbols) {
  return failure(failed(verifyGradients(function)) ||
                 failed(verifySources(function, symbols)) ||
                 failed(verifyFreshness(function, symbols)) ||
                 failed(verifyTurns(function, symbols)));
}

} // namespace dsx
