// Expands the ops of the algorithms that do not average gradients.

#pragma once

#include "dialect/Builder.h"

namespace dsx {

llvm::SmallVector<mlir::Value> expand(Builder &builder, FrozenStepOp op);
llvm::SmallVector<mlir::Value> expand(Builder &builder, AverageOp op);

} // namespace dsx
