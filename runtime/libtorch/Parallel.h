// Loops on the threads that PyTorch computes with.

#pragma once

#include <cstdint>
#include <functional>

namespace dsx {

/// Splits [0, work) among PyTorch's threads, in ranges of at least `grain`.
void runInParallel(int64_t work, int64_t grain,
                   const std::function<void(int64_t, int64_t)> &body);

} // namespace dsx
