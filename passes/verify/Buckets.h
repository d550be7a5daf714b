// Checks how weights leave their buckets, and how gradients enter them.

#pragma once

#include "dialect/Ops.h"

namespace dsx {

/// Checks that weights are fresh, gathered in their turn and unpacked from
/// their own bucket, and that gradients reach theirs exactly once.
mlir::LogicalResult verifyBucketUses(FuncOp function,
                                     mlir::SymbolTable &symbols);

} // namespace dsx
