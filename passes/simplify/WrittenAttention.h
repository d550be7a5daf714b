// Attention that a model writes out as two matmuls and a softmax.

#pragma once

#include "dialect/Ops.h"

namespace dsx {

/// Makes dsx.attention and dsx.attention_grad of each that has no dense mask
/// and whose scores nothing else uses. Returns whether there was any. Needs
/// simplified IR, and leaves dead ops behind.
bool foldWrittenAttention(FuncOp function);

} // namespace dsx
