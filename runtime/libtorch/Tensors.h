// Converts between the runtime's views and libtorch's tensors, copying nothing.

#pragma once

#include "runtime/executor/Executable.h"

#include <ATen/core/Tensor.h>

namespace dsx {

at::ScalarType toScalarType(proto::ElementType type);

/// Throws dsx::Error unless `tensor` is a plain, contiguous tensor on `device`.
BoundTensor bindTensor(const at::Tensor &tensor, c10::Device device);

/// A task whose operands lie on `device`.
struct TensorTask : Task {
  at::Tensor getInput(size_t index) const;
  at::Tensor getOutput(size_t index) const;

  /// Copies a library's result to its planned place. Throws dsx::Error if the
  /// shape or the element type is not the planned one.
  void store(size_t output, const at::Tensor &result) const;

  c10::Device device;
};

at::Tensor viewOperand(const Operand &operand, c10::Device device);
at::Tensor viewBytes(const std::byte *data, int64_t bytes, c10::Device device);

/// The elements of a contiguous tensor of int64 on the host.
std::span<const int64_t> viewIntegers(const at::Tensor &tensor);

/// `numbers` on the device of `like`, without waiting for it.
at::Tensor upload(std::span<const int64_t> numbers, const at::Tensor &like);

} // namespace dsx
