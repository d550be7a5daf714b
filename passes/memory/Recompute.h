// Moves part of a function into a later one, which gets what it needs by saving
// it or by computing it again.

#pragma once

#include "passes/memory/RecomputePolicy.h"

namespace dsx {

/// Moves `later`, which holds all the users of its ops, to a new function of
/// `kind` after `source`. Saved values are numbered from `firstSlot`. Ops that
/// `keepsPlace` accepts must be ones that can run again; if the new function
/// needs one, it has it where `source` did, and not just before its first use.
void splitOff(FuncOp source, const llvm::DenseSet<mlir::Operation *> &later,
              llvm::StringRef kind, const RecomputeOptions &options,
              size_t firstSlot = 0,
              llvm::function_ref<bool(mlir::Operation *)> keepsPlace = nullptr);

} // namespace dsx
