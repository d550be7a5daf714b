// Says which ops of a forward its backward may run again, and at what price.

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
};

/// The bytes that must go unsaved for an op to be worth running again. An op
/// without a price never is.
using Prices = llvm::DenseMap<mlir::Operation *, int64_t>;

/// For the ops of `step` that are not `later`.
Prices priceRecomputation(FuncOp step,
                          const llvm::DenseSet<mlir::Operation *> &later,
                          const RecomputeOptions &options);

} // namespace dsx
