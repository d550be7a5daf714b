// Builds ops on one rank's pieces of tensors.

#pragma once

#include "dialect/Builder.h"
#include "passes/sharding/Rules.h"

namespace dsx {

/// The piece of `whole` that the rank at `place` has.
mlir::Value cutPiece(Builder &builder, mlir::Value whole, SplitAttr split,
                     Size place);

/// The whole tensor, from the piece of each place.
mlir::Value joinPieces(Builder &builder, llvm::ArrayRef<mlir::Value> pieces,
                       SplitAttr split);

/// The whole tensor with that piece in it, and zeros elsewhere.
mlir::Value padPiece(Builder &builder, mlir::Value piece, SplitAttr split,
                     Size place);

/// A dsx.reshard. Two whole shardings ask for the first rank's tensor.
mlir::Value reshard(Builder &builder, mlir::Value input, mlir::StringAttr axis,
                    TensorSharding from, TensorSharding to);

/// A copy of `op` with other operands, and results of these shapes.
mlir::Operation *cloneWith(Builder &builder, mlir::Operation *op,
                           mlir::ValueRange operands,
                           llvm::ArrayRef<Shape> shapes);

/// Adds `shifts` to the origin of attention, from entry `first` on, if it has
/// dropout.
void shiftOrigin(mlir::Operation *attention, size_t first,
                 llvm::ArrayRef<Size> shifts);

/// What the rank at `place` computes of `op`, from operands that lie as
/// `sharding` says.
llvm::SmallVector<mlir::Value> localize(Builder &builder, mlir::Operation *op,
                                        const OpSharding &sharding,
                                        mlir::ValueRange operands, Size place);

// Embeddings and cross-entropy on a rank's piece of the vocabulary.

bool splitsVocabulary(mlir::Operation *op, const OpSharding &sharding);

/// As `localize`, for such an op.
llvm::SmallVector<mlir::Value> localizeVocabulary(Builder &builder,
                                                  mlir::Operation *op,
                                                  const OpSharding &sharding,
                                                  mlir::ValueRange operands,
                                                  Size place);

} // namespace dsx
