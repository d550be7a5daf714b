// Chooses between the two libraries that libtorch has for matmuls on a CPU.

#pragma once

#include "runtime/libtorch/Actions.h"

namespace dsx {

/// As `matmul.compute()`, but through oneDNN where that is faster than MKL.
/// The choice never depends on a timing, so a run repeats to the bit.
void computeOnHost(Matmul matmul);

} // namespace dsx
