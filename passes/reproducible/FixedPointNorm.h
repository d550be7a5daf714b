// A sum of squares that does not depend on how its terms are shared out.

#pragma once

#include "passes/lower/Update.h"

namespace dsx {

/// Of up to 2^40 elements, as an f64[1]. Each tensor is a piece along the axes
/// of its layout. Zeros, such as padding, change nothing.
Term sumSquaresInFixedPoint(Builder &builder, mlir::ValueRange tensors);

} // namespace dsx
