// Follows gradients through a backward, to drop the parts that none reaches.

#pragma once

#include "dialect/Ops.h"

namespace dsx {

/// Treats `absent` values as gradients that never arrive. As in autograd, an op
/// that gets only such gradients does not run, and one that also gets a real
/// one sees zeros. Each absent value must be the only result of its op, and
/// that op is erased.
void dropAbsentGradients(FuncOp function, llvm::DenseSet<mlir::Value> absent);

} // namespace dsx
