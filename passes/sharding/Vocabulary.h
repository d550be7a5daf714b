// Embeddings and cross-entropy on a rank's piece of the vocabulary.

#pragma once

#include "passes/sharding/Pieces.h"

namespace dsx {

bool splitsVocabulary(mlir::Operation *op, const OpSharding &sharding);

/// As `localize`, for such an op.
llvm::SmallVector<mlir::Value> localizeVocabulary(Builder &builder,
                                                  mlir::Operation *op,
                                                  const OpSharding &sharding,
                                                  mlir::ValueRange operands,
                                                  Size place);

} // namespace dsx
