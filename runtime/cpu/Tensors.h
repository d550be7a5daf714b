// Converts between the runtime's views and libtorch's tensors, copying nothing.

#pragma once

#include "runtime/executor/Executable.h"

#include <ATen/core/Tensor.h>

namespace dsx {

at::ScalarType toScalarType(proto::ElementType type);

at::Tensor toTensor(const Operand &operand);

/// Throws dsx::Error unless `tensor` is a plain, contiguous tensor on the CPU.
BoundTensor bindTensor(const at::Tensor &tensor);

/// Copies a library's result to its planned place. Throws dsx::Error if the
/// shape or the element type is not the planned one.
void storeResult(const at::Tensor &result, const Operand &output);

} // namespace dsx
