// Large tensors that get pages of their own and not malloc's.

#pragma once

#include <ATen/core/Tensor.h>

namespace dsx {

/// An uninitialised, contiguous tensor on the CPU. A large one lies on huge
/// pages, which go back to the system when it is freed. In malloc's heap, one
/// made anew at each step would leave holes that stay resident.
at::Tensor allocateTensor(at::IntArrayRef sizes, at::ScalarType type);

} // namespace dsx
