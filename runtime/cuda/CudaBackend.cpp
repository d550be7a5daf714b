// The parts of a back end that are a GPU's own: its kernels, arena and moves.

#include "runtime/cuda/CudaBackend.h"

#include "runtime/cuda/DeviceAttention.h"
#include "runtime/cuda/DeviceExperts.h"
#include "runtime/cuda/PinnedMemory.h"
#include "runtime/libtorch/TorchBackend.h"
#include "runtime/program/Error.h"

#include <c10/util/SmallVector.h>

#include <array>
#include <bit>
#include <limits>

namespace dsx {
namespace {

/// Loads a program's PTX and launches its kernels on the current stream. The
/// driver compiles the PTX for the chip, and caches the result itself.
class DeviceCode {
public:
  /// Throws dsx::Error if the program is not for this GPU, or does not load.
  DeviceCode(const proto::Program &program, const Gpu &gpu);
  DeviceCode(const DeviceCode &) = delete;
  DeviceCode &operator=(const DeviceCode &) = delete;
  ~DeviceCode();

  /// The action must run within a Gpu::Scope.
  Backend::Action prepare(const proto::Launch &launch) const;

private:
  const Gpu &gpu;
  CUmodule module = nullptr;
};

DeviceCode::DeviceCode(const proto::Program &program, const Gpu &gpu)
    : gpu(gpu) {
  if (program.chip().empty())
    fail("the program is for the CPU, not for ", gpu.device);
  if (program.ptx().empty())
    return;
  std::array<char, 2048> log{};
  std::array options{CU_JIT_ERROR_LOG_BUFFER,
                     CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  // An option that is a number takes the place of its pointer.
  std::array<void *, 2> values{log.data(),
                               std::bit_cast<void *>(log.size() - 1)};
  Gpu::Scope scope(gpu);
  CUresult result = gpu.driver.cuModuleLoadDataEx(
      &module, program.ptx().c_str(), options.size(), options.data(),
      values.data());
  gpu.driver.check(result,
                   concat("load the kernels for ", program.chip(), " on ",
                          gpu.device, log[0] ? ": " : "", log.data()));
}

DeviceCode::~DeviceCode() {
  // Queued work may still use the kernels, or the back end's literals.
  Gpu::Scope scope(gpu);
  gpu.driver.cuCtxSynchronize();
  if (module)
    gpu.driver.cuModuleUnload(module);
}

Backend::Action DeviceCode::prepare(const proto::Launch &launch) const {
  CUfunction kernel = nullptr;
  Gpu::Scope scope(gpu);
  CUresult found =
      gpu.driver.cuModuleGetFunction(&kernel, module, launch.symbol().c_str());
  if (found == CUDA_ERROR_NOT_FOUND)
    fail("the program has no kernel named ", launch.symbol());
  gpu.driver.check(found, "load a kernel");
  return [this, kernel, &launch](const Task &task) {
    int64_t blocks = task.sizes[launch.work()];
    if (blocks <= 0)
      return;
    if (blocks > std::numeric_limits<int32_t>::max())
      fail("a grid cannot have ", blocks, " blocks");
    c10::SmallVector<uint64_t, 64> words;
    for (auto operands : {task.inputs, task.outputs})
      for (const Operand &operand : operands)
        words.push_back(reinterpret_cast<uintptr_t>(operand.data));
    words.push_back(task.seed);
    for (int index : launch.scalars())
      words.push_back(task.sizes[index]);
    c10::SmallVector<void *, 64> parameters;
    for (uint64_t &word : words)
      parameters.push_back(&word);
    gpu.driver.check(
        gpu.driver.cuLaunchKernel(kernel, blocks, 1, 1, launch.threads(), 1, 1,
                                  /*sharedMemBytes=*/0, gpu.getCurrentStream(),
                                  parameters.data(), nullptr),
        "launch a kernel");
  };
}

class CudaBackend final : public TorchBackend {
public:
  CudaBackend(const proto::Program &program, std::shared_ptr<Gpu> shared)
      : TorchBackend(shared->device, [](at::ScalarType type) { return type; }),
        gpu(std::move(shared)), code(program, *gpu), chip(program.chip()),
        isPipeline(!program.interface().pipeline().empty()) {}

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

  void runExperts(const TensorTask &task) override {
    if (!runDeviceExperts(task, chip))
      TorchBackend::runExperts(task);
  }

  void attend(const Attention &attention) override {
    runDeviceAttention(attention);
  }

  AttentionKernel planBands(std::shared_ptr<const BandedMask> mask) override {
    return planDeviceBands(std::move(mask));
  }

  void lendArena(int64_t bytes,
                 const std::function<void(std::byte *)> &body) override {
    Gpu::Scope scope(*gpu);
    // A receive that has been posted may need work that is yet to be queued.
    gpu->lendArena(bytes, /*mayWait=*/!isPipeline, body);
  }

  std::shared_ptr<Gpu> gpu;
  DeviceCode code;
  std::string chip;
  bool isPipeline;
  std::optional<CopyStream> copies;
};

} // namespace

std::unique_ptr<Backend> makeCudaBackend(const proto::Program &program,
                                         std::shared_ptr<Gpu> gpu) {
  return std::make_unique<CudaBackend>(program, std::move(gpu));
}

} // namespace dsx
