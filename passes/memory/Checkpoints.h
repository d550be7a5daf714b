// The regions that a model checkpoints. An op's location tells its region, so
// that rewrites pass it on: `"mlp"(fused<3>["model.py":7:0])` lies in number 3.

#pragma once

#include "mlir/IR/BuiltinAttributes.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Location.h"

namespace dsx {

/// The region's number, or null outside any.
inline mlir::Attribute findCheckpoint(mlir::Location location) {
  auto fused = location->findInstanceOf<mlir::FusedLoc>();
  return fused ? fused.getMetadata() : nullptr;
}

inline mlir::Location withCheckpoint(mlir::Location location, int64_t number) {
  if (auto named = mlir::dyn_cast<mlir::NameLoc>(location))
    return mlir::NameLoc::get(named.getName(),
                              withCheckpoint(named.getChildLoc(), number));
  mlir::MLIRContext *context = location.getContext();
  auto fused = mlir::dyn_cast<mlir::FusedLoc>(location);
  return mlir::FusedLoc::get(
      context, fused ? fused.getLocations() : llvm::ArrayRef(location),
      mlir::IntegerAttr::get(mlir::IntegerType::get(context, 64), number));
}

} // namespace dsx
