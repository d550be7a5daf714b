// Chooses between the two libraries that libtorch has for products on a CPU.

#pragma once

#include "runtime/libtorch/Actions.h"

namespace dsx {

/// As `product.compute()`, but through oneDNN where that is faster than MKL.
/// The choice never depends on a timing, so a run repeats to the bit.
void computeOnHost(Product product);

} // namespace dsx
