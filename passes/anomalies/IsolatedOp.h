// One op as a module of its own, which one process can run.

#pragma once

#include "dialect/Ops.h"

namespace dsx {

struct IsolatedOp {
  /// A `@step` from the op's operands to its results.
  std::string text;
  /// What its symbols stand for, where the op is.
  Shape symbols;
};

IsolatedOp isolate(mlir::Operation *op);

} // namespace dsx
