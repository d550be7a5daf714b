// The rewrites of dsx-simplify, for a pass that needs them half-way.

#pragma once

#include "dialect/Ops.h"

namespace dsx {

void simplifyModule(mlir::ModuleOp module);

} // namespace dsx
