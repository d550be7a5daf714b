// Attention on the CPU.

#pragma once

#include "runtime/libtorch/Attention.h"

namespace dsx {

/// Uses the flash kernels where they apply, and otherwise the plain formula.
void runHostAttention(const Attention &attention);

} // namespace dsx
