// The loops that a fusion runs over, and their order, whatever the target.

#pragma once

#include "codegen/Strided.h"
#include "dialect/Ops.h"

namespace dsx {

/// A fusion's domain with dimensions of size 1 dropped, and neighbours merged
/// where every tensor steps through them evenly. There is at least one loop.
struct LoopNest {
  struct Loop {
    Size size;
    bool reduced;
  };

  LoopNest(FusionOp fusion, llvm::ArrayRef<Strided> inputs,
           llvm::ArrayRef<Strided> outputs);

  bool reduces() const;
  /// The loops that are reduced, or else the last one.
  llvm::SmallVector<size_t> getSwept() const;

  /// It has a sum whose order must follow from that sum's shape alone, and not
  /// from strides or from what else the fusion holds. No loops are then merged.
  bool isPinned;
  /// Outermost first.
  llvm::SmallVector<Loop> loops;
  /// A stride for each loop. The keys are the arguments of the fusion's body,
  /// the fusion's results, and the iotas and random ops, whose "address" is the
  /// index that they count by.
  llvm::DenseMap<mlir::Value, Shape> strides;
  /// Of the tables and the partial sums, whose rows no loop steps through.
  llvm::DenseMap<mlir::Value, Size> rowStrides;
  /// The results that are partial sums. All have one shape.
  llvm::SmallVector<mlir::OpResult> partials;
};

// The order in which a kernel computes a fusion's values.
//
// A sweep is one pass over the reduced loops, or without any over the last. A
// reduction that needs another's result gets a later sweep, which computes its
// elementwise operands again: they come from cache, and need no scratch memory.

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
  /// The partial sums that it adds to.
  llvm::SmallVector<mlir::OpResult> partials;

  bool sweeps() const {
    return !reductions.empty() || !inside.empty() || !partials.empty();
  }
};

/// Floating-point reductions accumulate in at least f32, and sums that may be
/// longer than `longestInF32` in f64.
llvm::SmallVector<Round, 2> planRounds(FusionOp fusion, const LoopNest &nest,
                                       int64_t longestInF32);

/// The value inside the fusion that becomes `result`.
mlir::Value getYielded(mlir::OpResult result);

} // namespace dsx
