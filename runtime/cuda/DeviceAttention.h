// Attention on a GPU.

#pragma once

#include "runtime/libtorch/Attention.h"

namespace dsx {

/// Uses libtorch's flash kernels for 16 bits without a mask, and otherwise its
/// memory-efficient ones. Neither takes f64 or a soft cap, which get the plain
/// formula.
void runDeviceAttention(const Attention &attention);

/// As TorchBackend::planBands. Uses the variable-length flash kernels where
/// they apply, and otherwise tiles.
AttentionKernel planDeviceBands(std::shared_ptr<const BandedMask> mask);

// What the two have in common.

/// Rows must start at multiples of this many elements.
constexpr int64_t kAlignment = 8;
constexpr int64_t kFlashMostSequences = 65535;

at::Tensor padRows(const at::Tensor &tensor, int64_t multiple, double with = 0);

/// Whether the flash kernels take its types and, once they are equal, its
/// widths.
bool suitsFlash(const Attention &attention);

/// The kernels take no generator, so under dropout the default one is lent to
/// them.
void lendGenerator(const Attention &attention, uint64_t seed,
                   const std::function<void()> &kernel);

} // namespace dsx
