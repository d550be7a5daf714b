// Partitions a module over the ranks along `sp` or `tp`.

#pragma once

#include "passes/sharding/Propagation.h"

namespace dsx {

/// Fails unless `step` can be split along `axis`. If its ranks share a batch,
/// random numbers become hashes of their index, so that any piece of them can
/// be computed.
mlir::LogicalResult prepareToSplit(FuncOp step, MeshAxis axis);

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

} // namespace dsx
