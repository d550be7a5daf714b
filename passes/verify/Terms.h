// The layouts along `sp` and `tp`, whose ranks compute parts of one result.

#pragma once

#include "dialect/Ops.h"

namespace dsx {

/// Checks that along `axis` each pending sum is reduced exactly once, and that
/// nothing made from a piece passes for whole. Shapes check the pieces.
mlir::LogicalResult verifyTerms(mlir::Operation *op, mlir::StringAttr axis,
                                mlir::SymbolTable &symbols);

/// The error for an op that would need the whole sum.
mlir::LogicalResult refusePending(mlir::Operation *op, mlir::StringAttr axis);

} // namespace dsx
