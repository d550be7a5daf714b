// The order in which a kernel computes a fusion's values.
//
// A sweep is one pass over the reduced loops, or without any over the last. A
// reduction that needs another's result gets a later sweep, which computes its
// elementwise operands again: they come from cache, and need no scratch memory.

#pragma once

#include "codegen/kernel/LoopNest.h"

namespace dsx {

struct Reduction {
  ReduceOp op;
  /// The element type that it accumulates in.
  mlir::Type type;

  llvm::StringRef getKind() const { return ReduceOp(op).getKind(); }
};

/// What comes before one sweep, and the sweep.
struct Round {
  /// Values that stay the same during a sweep, and results that do.
  llvm::SmallVector<mlir::Value> steady;
  llvm::SmallVector<mlir::OpResult> outside;
  /// What the sweep finishes, and what it writes.
  llvm::SmallVector<Reduction> reductions;
  llvm::SmallVector<mlir::OpResult> inside;

  bool sweeps() const { return !reductions.empty() || !inside.empty(); }
};

/// Floating-point reductions accumulate in at least f32, and sums that may be
/// longer than `longestInF32` in f64.
llvm::SmallVector<Round, 2> planRounds(FusionOp fusion, const LoopNest &nest,
                                       int64_t longestInF32);

/// The value inside the fusion that becomes `result`.
mlir::Value getYielded(mlir::OpResult result);

} // namespace dsx
