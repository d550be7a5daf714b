// Moves part of a function into a later one, which gets what it needs by saving
// it or by recomputation.

#pragma once

#include "dialect/Ops.h"

namespace dsx {

/// The options of dsx-split-phases.
struct RecomputeOptions {
  static constexpr int64_t free = 255, full = 256, everything = 257;

  int64_t level = 0;
  bool checkpoints = false;
  std::string rates = {};
  llvm::SmallVector<int64_t> hints;
  bool resends = false;
};

/// The bytes that must go unsaved for an op to be worth running again. An op
/// without a price never is.
using Prices = llvm::DenseMap<mlir::Operation *, int64_t>;

struct RecomputePolicy {
  Prices prices;
  /// Those ops with a price whose results are never saved.
  llvm::DenseSet<mlir::Operation *> unsaved;
};

/// Says which ops of `step` that are not `later` may be recomputed.
RecomputePolicy
chooseRecomputePolicy(FuncOp step,
                      const llvm::DenseSet<mlir::Operation *> &later,
                      const RecomputeOptions &options);

/// Moves `later`, which holds all the users of its ops, to a new function of
/// `kind` after `source`. Saved values are numbered from `firstSlot`. Ops that
/// `keepsPlace` accepts must be ones that can run again; if the new function
/// needs one, it has it where `source` did, and not just before its first use.
void splitOff(FuncOp source, const llvm::DenseSet<mlir::Operation *> &later,
              llvm::StringRef kind, const RecomputeOptions &options,
              size_t firstSlot = 0,
              llvm::function_ref<bool(mlir::Operation *)> keepsPlace = nullptr);

} // namespace dsx
