// The passes of dsx. Passes.td says what each does.

#pragma once

#include "dialect/Ops.h"

#include "mlir/Pass/Pass.h"

namespace dsx {

#define GEN_PASS_DECL
#include "passes/Passes.h.inc"

} // namespace dsx
