// Reads the structure of an attention mask from the ops that compute it.

#pragma once

#include "dialect/Ops.h"

namespace dsx {

/// A tensor that is part of a mask `[batch, heads, queries, keys]`.
struct MaskPart {
  mlir::Value value;
  /// The mask's dimension for each of the value's; -1 for those of size 1.
  llvm::SmallVector<int, 4> dims;

  /// The value's shape as four dimensions that broadcast to the mask.
  Shape getMaskShape() const;
};

/// A query sees a key if it is no later (where `causal`) and all parts hold.
/// A mask that adds to the scores has itself as its one part.
struct MaskStructure {
  bool causal = false;
  llvm::SmallVector<MaskPart> parts;
};

MaskStructure analyzeMask(mlir::Value mask);

} // namespace dsx
