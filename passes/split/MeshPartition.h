// Partitions a module over the ranks along `sp` or `tp`.

#pragma once

#include "passes/split/Propagation.h"

namespace dsx {

/// Fails unless `step` can be split along `axis`. Random numbers become hashes
/// of their index, so that any piece of them can be computed.
mlir::LogicalResult prepareToSplit(FuncOp step, MeshAxis axis);

/// Propagates what dsx.pin asks for along `axis`.
void seedPins(FuncOp step, MeshAxis axis, Propagation &plan);

/// The splits of each parameter in the buckets of an earlier compile; nothing
/// if the module has none.
std::optional<llvm::DenseMap<mlir::Attribute, mlir::ArrayAttr>>
readFixedSplits(mlir::ModuleOp module);

void addSplit(ParameterOp parameter, SplitAttr split);

/// Adds a line to what dsx.explain shows.
void addRemark(mlir::ModuleOp module, const llvm::Twine &text);

/// Adds the axis to the mesh, and rewrites `step` as `plan` says.
void partitionOverMesh(FuncOp step, MeshAxis axis, Propagation &plan);

} // namespace dsx
