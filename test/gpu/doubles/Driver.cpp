// The double of libcuda. It refuses what the driver's documentation says is an
// error, and notes a fault where that leaves the outcome undefined.

#include "runtime/program/Error.h"
#include "test/gpu/doubles/Controls.h"
#include "test/gpu/doubles/Ptx.h"

#include <cuda.h>

#include <array>
#include <cstring>
#include <limits>
#include <memory>

using namespace dsx::doubles;

struct CUctx_st {
  std::atomic<int> retained;
};

struct CUevent_st {
  int device;
  Mark mark;
};

struct CUfunc_st {
  CUmod_st *module;
  const Kernel *kernel;
};

/// Never destroyed, so that a use after unloading can be told.
struct CUmod_st {
  int device;
  Module code;
  std::deque<CUfunc_st> functions;
  std::atomic<bool> loaded = true;
};

namespace {

std::atomic<bool> started = false;
std::array<CUctx_st, kDevices> contexts;
thread_local std::vector<CUcontext> stack;

std::atomic<int> capability = 90;
std::atomic<int64_t> eventWaits = 0;
std::atomic<int64_t> droppedWait = -1;

CUresult checkDevice(CUdevice device) {
  if (!started)
    return CUDA_ERROR_NOT_INITIALIZED;
  return device >= 0 && device < kDevices ? CUDA_SUCCESS
                                          : CUDA_ERROR_INVALID_DEVICE;
}

/// Null stands for the default stream of the current context.
Stream &findStream(CUstream stream) {
  return stream ? *reinterpret_cast<Stream *>(stream)
                : Stream::getDefault(getCurrentDevice());
}

} // namespace

int dsx::doubles::getCurrentDevice() {
  bool active = !stack.empty() && stack.back()->retained > 0;
  return active ? static_cast<int>(stack.back() - contexts.data()) : -1;
}

int64_t dsxCountEventWaits() { return eventWaits; }
void dsxDropEventWait(int64_t number) { droppedWait = number; }
void dsxSetComputeCapability(int value) { capability = value; }

#define REFUSE_IF(condition, error)                                            \
  if (condition)                                                               \
  return CUDA_ERROR_##error
#define NEED_DEVICE(device)                                                    \
  if (CUresult result = checkDevice(device))                                   \
  return result
#define NEED_CONTEXT() REFUSE_IF(getCurrentDevice() < 0, INVALID_CONTEXT)

// NVIDIA names these functions, some with a version after an underscore.
// NOLINTBEGIN(readability-identifier-naming)

DSX_EXPORT CUresult cuInit(unsigned flags) {
  REFUSE_IF(flags != 0, INVALID_VALUE);
  started = true;
  return CUDA_SUCCESS;
}

DSX_EXPORT CUresult cuGetErrorString(CUresult, const char **text) {
  *text = "refused by the double";
  return CUDA_SUCCESS;
}

DSX_EXPORT CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  NEED_DEVICE(ordinal);
  *device = ordinal;
  return CUDA_SUCCESS;
}

DSX_EXPORT CUresult cuDeviceGetAttribute(int *value,
                                         CUdevice_attribute attribute,
                                         CUdevice device) {
  NEED_DEVICE(device);
  if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) {
    *value = kMultiprocessors;
    return CUDA_SUCCESS;
  }
  bool major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
  REFUSE_IF(!major && attribute != CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            INVALID_VALUE);
  *value = major ? capability / 10 : capability % 10;
  return CUDA_SUCCESS;
}

DSX_EXPORT CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
  NEED_DEVICE(device);
  *uuid = {{static_cast<char>(device)}};
  return CUDA_SUCCESS;
}

DSX_EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext *context,
                                             CUdevice device) {
  NEED_DEVICE(device);
  *context = &contexts[device];
  ++contexts[device].retained;
  return CUDA_SUCCESS;
}

DSX_EXPORT CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  NEED_DEVICE(device);
  REFUSE_IF(contexts[device].retained == 0, INVALID_CONTEXT);
  --contexts[device].retained;
  return CUDA_SUCCESS;
}

DSX_EXPORT CUresult cuCtxPushCurrent(CUcontext context) {
  REFUSE_IF(!context || context->retained == 0, INVALID_CONTEXT);
  stack.push_back(context);
  return CUDA_SUCCESS;
}

DSX_EXPORT CUresult cuCtxPopCurrent(CUcontext *context) {
  REFUSE_IF(stack.empty(), INVALID_CONTEXT);
  *context = stack.back();
  stack.pop_back();
  return CUDA_SUCCESS;
}

DSX_EXPORT CUresult cuCtxSynchronize() {
  NEED_CONTEXT();
  synchronizeDevice(getCurrentDevice());
  return CUDA_SUCCESS;
}

DSX_EXPORT CUresult cuModuleLoadDataEx(CUmodule *module, const void *image,
                                       unsigned count, CUjit_option *options,
                                       void **values) {
  NEED_CONTEXT();
  std::map<CUjit_option, void *> given;
  for (unsigned index = 0; index < count; ++index)
    given[options[index]] = values[index];
  Module code;
  try {
    code = parsePtx(static_cast<const char *>(image), findStream(nullptr));
    if (code.capability > capability)
      dsx::fail("the SM version specified by .target is too high");
  } catch (const std::exception &error) {
    std::snprintf(
        static_cast<char *>(given[CU_JIT_ERROR_LOG_BUFFER]),
        reinterpret_cast<size_t>(given[CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]),
        "%s", error.what());
    return CUDA_ERROR_INVALID_PTX;
  }
  *module = keepForGood(new CUmod_st{getCurrentDevice(), std::move(code), {}});
  return CUDA_SUCCESS;
}

DSX_EXPORT CUresult cuModuleUnload(CUmodule module) {
  NEED_CONTEXT();
  REFUSE_IF(!module || !module->loaded.exchange(false), INVALID_VALUE);
  return CUDA_SUCCESS;
}

DSX_EXPORT CUresult cuModuleGetFunction(CUfunction *function, CUmodule module,
                                        const char *name) {
  NEED_CONTEXT();
  REFUSE_IF(!module || !module->loaded, INVALID_VALUE);
  REFUSE_IF(!module->code.kernels.contains(name), NOT_FOUND);
  module->functions.push_back({module, &module->code.kernels.at(name)});
  *function = &module->functions.back();
  return CUDA_SUCCESS;
}

DSX_EXPORT CUresult cuLaunchKernel(CUfunction function, unsigned gridX,
                                   unsigned gridY, unsigned gridZ,
                                   unsigned blockX, unsigned blockY,
                                   unsigned blockZ, unsigned sharedBytes,
                                   CUstream handle, void **parameters,
                                   void **extra) {
  NEED_CONTEXT();
  Stream &stream = findStream(handle);
  REFUSE_IF(!function || !function->module->loaded ||
                stream.device != getCurrentDevice() ||
                function->module->device != stream.device,
            INVALID_HANDLE);
  const Kernel &kernel = *function->kernel;
  REFUSE_IF(
      gridX == 0 || gridX > unsigned{std::numeric_limits<int32_t>::max()} ||
          blockX == 0 || blockX > static_cast<unsigned>(kernel.mostThreads) ||
          (parameters && extra),
      INVALID_VALUE);
  REFUSE_IF(gridY * gridZ * blockY * blockZ != 1 || sharedBytes != 0 || extra,
            NOT_SUPPORTED);
  std::vector<uint64_t> words(kernel.parameters.size());
  for (size_t index = 0; index < words.size(); ++index)
    words[index] = *static_cast<uint64_t *>(parameters[index]);
  stream.push(kernel.name, [=](const Job &job) {
    runKernel(*function->kernel, gridX, static_cast<int>(blockX), words, job);
    if (!function->module->loaded)
      dsx::fail(job.name, " was unloaded before it had run");
  });
  return CUDA_SUCCESS;
}

// A graph is a function that queues its work again, on PyTorch's current
// stream.
DSX_EXPORT CUresult cuGraphLaunch(CUgraphExec graph, CUstream) {
  NEED_CONTEXT();
  REFUSE_IF(!graph, INVALID_VALUE);
  reinterpret_cast<void (*)()>(graph)();
  return CUDA_SUCCESS;
}

DSX_EXPORT CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags,
                                               int) {
  NEED_CONTEXT();
  // The other kind waits for the default stream, which is not modelled.
  REFUSE_IF(flags != CU_STREAM_NON_BLOCKING, NOT_SUPPORTED);
  *stream = reinterpret_cast<CUstream>(new Stream(getCurrentDevice()));
  return CUDA_SUCCESS;
}

DSX_EXPORT CUresult cuStreamDestroy(CUstream stream) {
  REFUSE_IF(!stream, INVALID_HANDLE);
  return CUDA_SUCCESS;
}

// The host's pointer to pinned memory is never dereferenced, so it too is the
// device's.
DSX_EXPORT CUresult cuMemHostAlloc(void **memory, size_t bytes,
                                   unsigned flags) {
  NEED_CONTEXT();
  REFUSE_IF(bytes == 0 || flags != CU_MEMHOSTALLOC_DEVICEMAP, INVALID_VALUE);
  *memory = std::bit_cast<void *>(allocate(
      Stream::getDefault(getCurrentDevice()), static_cast<int64_t>(bytes)));
  return CUDA_SUCCESS;
}

DSX_EXPORT CUresult cuMemHostGetDevicePointer(CUdeviceptr *address,
                                              void *memory, unsigned flags) {
  NEED_CONTEXT();
  REFUSE_IF(flags != 0, INVALID_VALUE);
  *address = reinterpret_cast<uintptr_t>(memory);
  return CUDA_SUCCESS;
}

DSX_EXPORT CUresult cuMemFreeHost(void *memory) {
  release(reinterpret_cast<uintptr_t>(memory));
  return CUDA_SUCCESS;
}

DSX_EXPORT CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from,
                                  size_t count, CUstream stream) {
  NEED_CONTEXT();
  findStream(stream).push("cuMemcpyAsync", [=](const Job &job) {
    auto bytes = static_cast<int64_t>(count);
    std::memcpy(job.touch(to, bytes, true), job.touch(from, bytes, false),
                count);
  });
  return CUDA_SUCCESS;
}

DSX_EXPORT CUresult cuStreamWaitEvent(CUstream stream, CUevent event,
                                      unsigned flags) {
  NEED_CONTEXT();
  REFUSE_IF(!event, INVALID_HANDLE);
  REFUSE_IF(flags != CU_EVENT_WAIT_DEFAULT, INVALID_VALUE);
  if (eventWaits++ != droppedWait)
    findStream(stream).follow(event->mark);
  return CUDA_SUCCESS;
}

DSX_EXPORT CUresult cuEventCreate(CUevent *event, unsigned flags) {
  NEED_CONTEXT();
  REFUSE_IF(flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING),
            INVALID_VALUE);
  *event = new CUevent_st{getCurrentDevice(), {}};
  return CUDA_SUCCESS;
}

DSX_EXPORT CUresult cuEventRecord(CUevent event, CUstream handle) {
  NEED_CONTEXT();
  Stream &stream = findStream(handle);
  REFUSE_IF(!event || event->device != stream.device, INVALID_HANDLE);
  if (stream.reserved)
    noteFault("an event was recorded while NCCL was still queueing its work");
  event->mark = stream.getMark();
  return CUDA_SUCCESS;
}

DSX_EXPORT CUresult cuEventQuery(CUevent event) {
  REFUSE_IF(!event, INVALID_HANDLE);
  return event->mark.isReached() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

DSX_EXPORT CUresult cuEventDestroy(CUevent event) {
  REFUSE_IF(!event, INVALID_HANDLE);
  delete event;
  return CUDA_SUCCESS;
}

// NOLINTEND(readability-identifier-naming)
