// Which values a function still needs, and how much memory they take.

#pragma once

#include "dialect/Ops.h"

namespace dsx {

/// Erases the ops whose results nothing uses, gathers of weights included.
void eraseDeadOps(FuncOp function);

/// Erases `op` and all that follows from its results.
void eraseWithUsers(mlir::Operation *op);

/// What a symbol without a hint is taken for.
inline constexpr int64_t typicalSize = 64;

/// The value of a size on the first rank.
int64_t estimate(Size size, llvm::ArrayRef<int64_t> hints);

/// The bytes of a tensor.
int64_t estimateBytes(TensorType type, llvm::ArrayRef<int64_t> hints = {});

} // namespace dsx
