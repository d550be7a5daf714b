// The loops that a fusion runs over, whatever the target.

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

  /// Outermost first.
  llvm::SmallVector<Loop> loops;
  /// A stride for each loop. The keys are the arguments of the fusion's body,
  /// the fusion's results, and the iotas and random ops, whose "address" is the
  /// index that they count by.
  llvm::DenseMap<mlir::Value, Shape> strides;
};

} // namespace dsx
