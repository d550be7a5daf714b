// The text of sizes.

#pragma once

#include "dialect/Ops.h"

namespace dsx {

/// Reads what Size::str writes, within the limits of dialect/Limits.h.
mlir::ParseResult parseSize(mlir::AsmParser &parser, Size &size);

} // namespace dsx
