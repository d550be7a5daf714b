// Attention on a GPU.

#pragma once

#include "runtime/libtorch/Attention.h"

namespace dsx {

/// Uses libtorch's flash kernels for 16 bits without a mask, and otherwise its
/// memory-efficient ones. Neither takes f64, which gets the plain formula.
void runDeviceAttention(const Attention &attention);

} // namespace dsx
