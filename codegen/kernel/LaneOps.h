// The arithmetic of the dialect's elementwise ops, on vectors of elements.

#pragma once

#include "dialect/Ops.h"

#include "mlir/IR/Builders.h"

namespace dsx {

/// Emits arith, math and vector ops on `width` lanes. In registers, narrower
/// floats are f32 values that have been rounded as eager PyTorch rounds them.
/// `element` arguments are the dialect's types, in the builder's context.
class LaneOps {
public:
  LaneOps(mlir::ImplicitLocOpBuilder &builder, int64_t width)
      : builder(builder), width(width) {}

  mlir::VectorType vectorOf(mlir::Type scalar) const;
  /// The scalar type that an element has in memory.
  mlir::Type storedType(mlir::Type element) const;

  mlir::Value real(double value, mlir::Type scalar);
  mlir::Value integer(int64_t value, unsigned bits = 64);
  mlir::Value splat(mlir::Value scalar);
  mlir::Value extract(mlir::Value vector, int64_t lane);
  /// 0, 1, 2, ... as i64.
  mlir::Value laneNumbers();

  mlir::Value fromMemory(mlir::Value stored, mlir::Type element);
  mlir::Value toMemory(mlir::Value value, mlir::Type element);
  mlir::Value convert(mlir::Value value, mlir::Type from, mlir::Type to);

  /// The result of an elementwise op.
  mlir::Value apply(mlir::Operation *op, mlir::ValueRange operands);

  // The parts of a reduction whose `kind` is that of dsx.reduce.
  mlir::Value neutral(llvm::StringRef kind, mlir::Type element);
  mlir::Value combine(llvm::StringRef kind, mlir::Type element, mlir::Value lhs,
                      mlir::Value rhs);
  /// Combines the lanes, and gives each the result.
  mlir::Value combineLanes(llvm::StringRef kind, mlir::Type element,
                           mlir::Value value);

  /// Uniform f32 numbers in [0, 1) from i64 indices, and a scalar seed and
  /// stream.
  mlir::Value random(mlir::Value indices, mlir::Value seed, mlir::Value stream);

private:
  mlir::Type registerType(mlir::Type element) const;
  mlir::Value round(mlir::Value value, mlir::Type element);
  mlir::Value exp(mlir::Value x);
  mlir::Value log(mlir::Value x);
  mlir::Value applyToReals(mlir::Operation *op, mlir::Value lhs,
                           mlir::Value rhs);
  mlir::Value applyToIntegers(mlir::Operation *op, mlir::Value lhs,
                              mlir::Value rhs);
  mlir::Value bin(mlir::Value reals, mlir::Value binWidth);
  mlir::Value addBinned(mlir::Value lhs, mlir::Value rhs);
  mlir::Value unbin(mlir::Value sum, mlir::Value binWidth);
  /// The integer of a binned sum's top bin.
  mlir::Value findUpper(mlir::Value sum);
  /// Xors `value` with itself shifted right, and multiplies by `factor`.
  mlir::Value stir(mlir::Value value, int64_t shift, uint64_t factor);

  template <typename Op, typename... Arguments>
  mlir::Value make(Arguments... arguments) {
    return Op::create(builder, arguments...);
  }

  mlir::ImplicitLocOpBuilder &builder;
  int64_t width;
};

// Conversions between f32 and 8-bit floats, in integer ops that any target has.

/// From a vector of i8 with the bits of `format` to a vector of f32.
mlir::Value widenFp8(mlir::ImplicitLocOpBuilder &builder, mlir::Value bytes,
                     mlir::Type format);

/// The other way, to the nearest and ties to even. Finite numbers saturate. An
/// infinity becomes NaN in a format that has none.
mlir::Value narrowToFp8(mlir::ImplicitLocOpBuilder &builder, mlir::Value reals,
                        mlir::Type format);

} // namespace dsx
