// Takes apart the sum that a gradient is, so that its terms can go their own
// ways.

#pragma once

#include "dialect/Ops.h"

namespace dsx {

struct SumTerm {
  mlir::Value value;
  /// Nothing but the sum used it.
  bool exclusive;
};

/// The terms of the value of `use`, in the order they are computed. Additions
/// that nothing else needs are undone, also those within a matmul or an
/// embedding gradient, and `use` is left with just one of the terms.
llvm::SmallVector<SumTerm> takeTerms(mlir::OpOperand &use);

} // namespace dsx
