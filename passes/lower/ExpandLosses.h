// Cross-entropy as elementwise ops.

#pragma once

#include "dialect/Builder.h"

namespace dsx {

/// What `op` yields from these operands, whose logits are the classes that
/// `columns` numbers.
mlir::Value buildLossGradient(Builder &builder, CrossEntropyGradOp::Adaptor op,
                              mlir::Value columns);

} // namespace dsx
