// Pins exactly the bytes asked for, where PyTorch would round up to a power of
// two.

#include "runtime/cuda/PinnedMemory.h"

#include "runtime/program/Error.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <bit>

namespace dsx {

at::Tensor allocatePinned(const std::shared_ptr<Gpu> &gpu, int64_t bytes) {
  at::TensorOptions options = at::device(gpu->device).dtype(at::kByte);
  if (bytes <= 0)
    return at::empty({0}, options);
  Gpu::Scope scope(*gpu);
  const Driver &driver = gpu->driver;
  std::string action = concat("offload ", bytes, " bytes to the host's memory");
  void *host = nullptr;
  driver.check(driver.cuMemHostAlloc(&host, bytes, CU_MEMHOSTALLOC_DEVICEMAP),
               action);
  std::shared_ptr<void> owner(host, [gpu](void *memory) {
    Gpu::Scope inner(*gpu);
    gpu->driver.cuCtxSynchronize();
    gpu->driver.cuMemFreeHost(memory);
  });
  CUdeviceptr address = 0;
  driver.check(driver.cuMemHostGetDevicePointer(&address, host, 0), action);
  return at::from_blob(
      std::bit_cast<void *>(address), {bytes}, [owner](void *) {}, options,
      gpu->device);
}

CopyStream::CopyStream(std::shared_ptr<Gpu> shared)
    : gpu(std::move(shared)), stream(gpu->createStream()) {}

CopyStream::~CopyStream() {
  Gpu::Scope scope(*gpu);
  gpu->driver.cuStreamDestroy(stream);
}

std::function<void()> CopyStream::start(std::byte *to, const std::byte *from,
                                        int64_t bytes) {
  if (bytes == 0)
    return [] {};
  Event(*gpu, gpu->getCurrentStream()).precede(stream);
  gpu->driver.check(gpu->driver.cuMemcpyAsync(std::bit_cast<CUdeviceptr>(to),
                                              std::bit_cast<CUdeviceptr>(from),
                                              bytes, stream),
                    "move an offloaded tensor");
  return [this, done = Event(*gpu, stream)] {
    done.precede(gpu->getCurrentStream());
  };
}

} // namespace dsx
