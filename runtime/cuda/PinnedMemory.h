// The host's memory as a place that a GPU offloads to.

#pragma once

#include "runtime/cuda/Gpu.h"

namespace dsx {

/// Uninitialised bytes in pinned memory, as a tensor of the GPU. Any of its
/// kernels can use them over the bus, so only programs need to know where they
/// lie.
at::Tensor allocatePinned(const std::shared_ptr<Gpu> &gpu, int64_t bytes);

/// Copies beside the computation. It is made and used within a Gpu::Scope.
class CopyStream {
public:
  explicit CopyStream(std::shared_ptr<Gpu> gpu);
  CopyStream(const CopyStream &) = delete;
  CopyStream &operator=(const CopyStream &) = delete;
  ~CopyStream();

  /// Starts after the work that is queued now. Later work waits for it once the
  /// result has been called.
  std::function<void()> start(std::byte *to, const std::byte *from,
                              int64_t bytes);

private:
  std::shared_ptr<Gpu> gpu;
  CUstream stream = nullptr;
};

} // namespace dsx
