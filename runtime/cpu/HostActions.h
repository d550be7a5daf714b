// Matmuls and attention on a CPU, for which libtorch has several kernels.

#pragma once

#include "runtime/libtorch/Actions.h"
#include "runtime/libtorch/Attention.h"

namespace dsx {

/// As `matmul.compute()`, but through oneDNN where that is faster than MKL.
/// The choice never depends on a timing, so a run repeats to the bit.
void computeOnHost(Matmul matmul);

/// The type that matmuls of `type` are best computed in on this processor.
/// Without instructions for 16 bits, libtorch's are tens of times slower than
/// in f32.
at::ScalarType getMatmulType(at::ScalarType type);

/// As computeOnHost, on f32 copies where getMatmulType asks for those.
void multiplyOnHost(Matmul matmul);

/// Uses the flash kernels where they apply, and otherwise the plain formula.
void runHostAttention(const Attention &attention);

} // namespace dsx
