// Builds ops with their result types worked out, so that passes read as maths.

#pragma once

#include "dialect/Ops.h"

#include "mlir/IR/Builders.h"

namespace dsx {

/// The type of a tensor that is computed from `operands`: along each axis it is
/// varying if any operand is, and otherwise lies as the operands do.
TensorType deriveType(mlir::Type element, llvm::ArrayRef<Size> shape,
                      mlir::ValueRange operands);

class Builder : public mlir::ImplicitLocOpBuilder {
public:
  /// Inserts before `op`, with its location.
  explicit Builder(mlir::Operation *op) : Builder(op, nullptr) {}
  Builder(mlir::Operation *op, Listener *listener)
      : ImplicitLocOpBuilder(op->getLoc(), op, listener) {}

  /// An elementwise op other than a cast.
  template <typename Op, typename... Operands>
  mlir::Value map(Operands... operands) {
    llvm::SmallVector<mlir::Value> values{operands...};
    mlir::Type element = Op::template hasTrait<trait::Comparison>()
                             ? getI1Type()
                             : elementOf(values.back());
    return Op::create(*this, mapType(element, values), operands...);
  }

  /// Starts a collective and waits for it. `attributes` are added to its own.
  template <typename Op>
  mlir::Value collective(mlir::Value input, mlir::StringAttr axis,
                         TensorType result,
                         llvm::ArrayRef<mlir::NamedAttribute> attributes = {}) {
    Op start =
        Op::create(*this, TokenType::get(getContext(), result), input, axis);
    for (mlir::NamedAttribute attribute : attributes)
      start->setAttr(attribute.getName(), attribute.getValue());
    return WaitOp::create(*this, result, start);
  }

  mlir::Value constant(double value, TensorType type);
  /// A constant without dimensions, with the element type of `like`.
  mlir::Value scalar(double value, mlir::Value like);
  mlir::Value integer(Size value);
  /// The index along `dim`, in a shape that broadcasts against `shape`.
  mlir::Value iota(llvm::ArrayRef<Size> shape, int64_t dim);
  mlir::Value reduce(llvm::StringRef kind, mlir::Value input,
                     llvm::ArrayRef<int64_t> dims);
  mlir::Value concat(mlir::ValueRange inputs, int64_t dim);

  // These return their input where they would change nothing.
  mlir::Value cast(mlir::Value input, mlir::Type element);
  mlir::Value broadcast(mlir::Value input, llvm::ArrayRef<Size> shape);
  mlir::Value reshape(mlir::Value input, llvm::ArrayRef<Size> shape);
  mlir::Value transpose(mlir::Value input, llvm::ArrayRef<int64_t> permutation);
  mlir::Value slice(mlir::Value input, int64_t dim, Size start, Size length);
  mlir::Value reinterpret(mlir::Value input, TensorType type);
  /// The same with the layout along one axis changed.
  mlir::Value relay(mlir::Value input, AxisLayout along) {
    return reinterpret(input, typeOf(input).withAxis(along));
  }
  /// The rank's own term or piece, as a tensor that varies.
  mlir::Value own(mlir::Value input);
  /// Undoes a slice, with `fill` for the rest of a dimension of `length`.
  mlir::Value pad(mlir::Value input, int64_t dim, Size start, Size length,
                  double fill = 0);

private:
  static TensorType mapType(mlir::Type element, mlir::ValueRange operands);
};

/// The number that fills `value`, if it is a constant and not a size.
std::optional<double> matchConstant(mlir::Value value);

} // namespace dsx
