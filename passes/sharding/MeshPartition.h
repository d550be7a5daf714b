// Partitions a module over the ranks along `sp` or `tp`.

#pragma once

#include "passes/sharding/Propagation.h"

namespace dsx {

/// Runs `split` on the module's `@step`, if there is one and the axis has
/// several ranks. Fails unless the step can be split along it. If its ranks
/// share a batch, random numbers first become hashes of their index, so that
/// any piece of them can be computed.
mlir::LogicalResult
splitStep(mlir::ModuleOp module, llvm::StringRef axisName, int64_t ranks,
          llvm::function_ref<mlir::LogicalResult(FuncOp, MeshAxis)> split);

/// Propagates what dsx.pin asks for along `axis`.
void seedPins(FuncOp step, MeshAxis axis, Propagation &plan);

/// Whether the module has the buckets of an earlier compile.
bool hasFixedLayout(mlir::ModuleOp module);

/// Along one axis, by the parameter's name.
using ParameterSplits = llvm::DenseMap<mlir::Attribute, SplitAttr>;

/// Stores the parameters as `splits` say, or as a fixed layout does. Returns
/// the splits that hold.
ParameterSplits declareSplits(mlir::ModuleOp module, llvm::StringRef axis,
                              ParameterSplits splits);

/// Adds the axis to the mesh, and rewrites `step` as `plan` says.
void partitionOverMesh(FuncOp step, MeshAxis axis, Propagation &plan);

// The sequence dimension of a step is found by its attention and its scans.

/// The matmuls of attention that the model writes out itself, as batched
/// matmuls of two activations in the forward.
llvm::SmallVector<MatmulOp> listScoreMatmuls(FuncOp step,
                                             const Propagation &plan);

/// The split of a scan's `value` by the groups of heads that share a key, or by
/// heads if all do.
SplitAttr splitHeads(mlir::Value key, mlir::Value value, MeshAxis axis);

/// The weight that `value` is a view, a cast or the decoding of, or null.
WeightOp findWeight(mlir::Value value);

/// Splits all that has a sequence dimension. A `ring` gives each rank an early
/// and a late stretch, so that causal attention is as much work for all.
void splitSequences(FuncOp step, MeshAxis axis, bool ring, Propagation &plan);

} // namespace dsx
