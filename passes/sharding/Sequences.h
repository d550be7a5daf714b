// Finds the sequence dimension of a step, by its attention.

#pragma once

#include "passes/sharding/Propagation.h"

namespace dsx {

/// The matmuls of attention that the model writes out itself, as batched
/// matmuls of two activations in the forward.
llvm::SmallVector<MatmulOp> listScoreMatmuls(FuncOp step,
                                             const Propagation &plan);

/// The weight that `value` is a view or a cast of, or null.
WeightOp findWeight(mlir::Value value);

/// Splits all that has a sequence dimension. A `ring` gives each rank an early
/// and a late stretch, so that causal attention is as much work for all.
void splitSequences(FuncOp step, MeshAxis axis, bool ring, Propagation &plan);

} // namespace dsx
