// Tensors as they lie in memory, and views of them that need no copy.

#pragma once

#include "dialect/Types.h"

namespace dsx {

struct Strided {
  /// An index into the function's buffers.
  size_t buffer = 0;
  mlir::Type element;
  /// In bytes.
  Size offset;
  Shape sizes;
  /// In elements; 0 for dimensions of size 1, so that equal views compare
  /// equal.
  Shape strides;

  /// A row-major tensor at the start of `buffer`.
  static Strided dense(size_t buffer, TensorType type);

  TensorType getType() const;
  bool isDense() const;

  Strided broadcast(llvm::ArrayRef<Size> shape) const;
  Strided transpose(llvm::ArrayRef<int64_t> permutation) const;
  Strided slice(size_t dim, Size start, Size length) const;
  /// Nothing if no strides give the new shape.
  std::optional<Strided> reshape(llvm::ArrayRef<Size> shape) const;
  /// The same bytes as `type`; nothing if the strides part its elements.
  std::optional<Strided> reinterpret(TensorType type) const;
  /// The row-major tensor that starts at element `start` of this dense one.
  Strided member(Size start, TensorType type) const;

  friend bool operator==(const Strided &, const Strided &) = default;
};

/// The strides of a row-major tensor.
Shape denseStrides(llvm::ArrayRef<Size> shape);

} // namespace dsx
