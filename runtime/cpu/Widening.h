// 16-bit matmuls on processors that have no instructions for them, where
// libtorch's are tens of times slower than in f32.

#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace dsx {

/// The type that matmuls of `type` are best computed in on this processor.
at::ScalarType getMatmulType(at::ScalarType type);

/// Calls `body` with an uninitialised f32 matrix, or batch of them, for each of
/// `like`: of its shape, and transposed if it is. Their memory is reused.
void lendWideMatrices(at::TensorList like,
                      const std::function<void(at::TensorList)> &body);

} // namespace dsx
