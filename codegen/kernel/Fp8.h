// Conversions between f32 and 8-bit floats, in integer ops that any target has.

#pragma once

#include "mlir/IR/Builders.h"

namespace dsx {

/// From a vector of i8 with the bits of `format` to a vector of f32.
mlir::Value widenFp8(mlir::ImplicitLocOpBuilder &builder, mlir::Value bytes,
                     mlir::Type format);

/// The other way, to the nearest and ties to even. Finite numbers saturate. An
/// infinity becomes NaN in a format that has none.
mlir::Value narrowToFp8(mlir::ImplicitLocOpBuilder &builder, mlir::Value reals,
                        mlir::Type format);

} // namespace dsx
