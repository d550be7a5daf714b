// Tells the gathers of weights from other collectives.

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

} // namespace dsx
