// What a GPU does in a way of its own.

#include "runtime/cuda/CudaBackend.h"

#include "runtime/cuda/DeviceAttention.h"
#include "runtime/cuda/DeviceCode.h"
#include "runtime/cuda/PinnedMemory.h"
#include "runtime/libtorch/TorchBackend.h"

namespace dsx {
namespace {

class CudaBackend final : public TorchBackend {
public:
  CudaBackend(const proto::Program &program, std::shared_ptr<Gpu> shared)
      : TorchBackend(shared->device, [](at::ScalarType type) { return type; }),
        gpu(std::move(shared)), code(program, *gpu) {}

  std::function<void()> startMove(std::byte *to, const std::byte *from,
                                  int64_t bytes) override {
    if (!copies)
      copies.emplace(gpu);
    return copies->start(to, from, bytes);
  }

private:
  Action prepareLaunch(const proto::Launch &launch) override {
    return code.prepare(launch);
  }

  void multiply(Matmul matmul) override { matmul.compute(); }

  void attend(const Attention &attention) override {
    runDeviceAttention(attention);
  }

  void lendArena(int64_t bytes,
                 const std::function<void(std::byte *)> &body) override {
    Gpu::Scope scope(*gpu);
    gpu->lendArena(bytes, body);
  }

  std::shared_ptr<Gpu> gpu;
  DeviceCode code;
  std::optional<CopyStream> copies;
};

} // namespace

std::unique_ptr<Backend> makeCudaBackend(const proto::Program &program,
                                         std::shared_ptr<Gpu> gpu) {
  return std::make_unique<CudaBackend>(program, std::move(gpu));
}

} // namespace dsx
