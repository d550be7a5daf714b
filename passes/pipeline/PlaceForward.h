// Chooses where the forward is cut.

#pragma once

#include "passes/pipeline/StepGraph.h"

namespace dsx {

/// Gives each placed op of the forward one of `staging.count` stages. If
/// `staging` has holders they are kept, and otherwise chosen. `cutAt` may name
/// the module that each stage after the first starts with.
mlir::LogicalResult placeForward(mlir::ModuleOp module, const StepGraph &graph,
                                 const CostModel &costs,
                                 llvm::ArrayRef<std::string> cutAt,
                                 Staging &staging);

/// The path of the module that an op of the forward comes from.
llvm::StringRef getModulePath(mlir::Operation *op);

} // namespace dsx
