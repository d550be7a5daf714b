// Returns the operands of the output layer in the place of its logits.

#pragma once

#include "dialect/Ops.h"

namespace dsx {

/// Says whether a value has as many elements as the logits.
using IsWide = llvm::function_ref<bool(mlir::Value)>;

/// Moves what computes `output` to a function of its own, and makes the
/// backward take the output's cotangent apart from the loss's. Returns false,
/// and changes nothing, if that takes more than matmuls, views and elementwise
/// ops.
bool deferOutput(OutputOp output, IsWide isWide);

} // namespace dsx
