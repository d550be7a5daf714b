// Tells the collectives of weights and gradients from the others.

#pragma once

#include "dialect/Ops.h"

namespace dsx {

/// The read whose slice `op` gathers, as it is or cast to 16 bits. Null if `op`
/// is no such gather.
inline ReadOp findGatheredRead(mlir::Operation *op) {
  auto gather = mlir::dyn_cast_if_present<AllGatherOp>(op);
  if (!gather)
    return nullptr;
  mlir::Value slice = gather.getInput();
  if (auto cast = slice.getDefiningOp<CastOp>())
    slice = cast.getInput();
  return slice.getDefiningOp<ReadOp>();
}

/// The op that the weights or gradients in a collective come from, such as a
/// dsx.read or a dsx.pack. Null if it carries no bucket.
inline mlir::Operation *findCarriedBucket(mlir::Operation *op) {
  while (op->getNumOperands() > 0 && !op->hasAttr("activation") &&
         (op->hasTrait<trait::Collective>() ||
          mlir::isa<WaitOp, DeferOp, CastOp, ConcatOp, ReinterpretOp, ReshapeOp,
                    SliceOp, TransposeOp>(op)))
    op = op->getOperand(0).getDefiningOp();
  return mlir::isa<ReadOp, StaleOp, PackOp, DeferredOp>(op) ? op : nullptr;
}

/// A bucket's `turns` have these for each of its stages.
enum class TurnKind : uint8_t { ForwardGather, BackwardGather, Reduction };
inline constexpr size_t turnsInStage = 3;

/// Where the bucket's `turns` have this one of `function`.
inline size_t findTurnSlot(BucketOp bucket, FuncOp function, TurnKind kind) {
  auto stages = bucket.getStages().value_or(llvm::ArrayRef<int64_t>());
  const int64_t *own = llvm::find(stages, function.getNumber());
  return static_cast<size_t>(kind) +
         (own == stages.end() ? 0 : turnsInStage * (own - stages.begin()));
}

} // namespace dsx
