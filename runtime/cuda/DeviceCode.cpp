// The driver compiles the PTX for the chip, and caches the result itself.

#include "runtime/cuda/DeviceCode.h"

#include "runtime/program/Error.h"

#include <c10/util/SmallVector.h>

#include <array>
#include <bit>
#include <limits>

namespace dsx {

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

} // namespace dsx
