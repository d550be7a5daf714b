// Shares PyTorch's context, streams and allocator.

#include "runtime/cuda/Gpu.h"

#include "runtime/program/Error.h"
#include "runtime/program/Target.h"

#include <ATen/ops/empty.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include <iomanip>

namespace dsx {

Gpu::Gpu(c10::Device device, const std::string &driverPath)
    : driver(driverPath), device(device) {
  std::string action = concat("open ", device);
  driver.check(driver.cuDeviceGet(&handle, device.index()), action);
  auto get = [&](CUdevice_attribute attribute) {
    int value = 0;
    driver.check(driver.cuDeviceGetAttribute(&value, attribute, handle),
                 action);
    return value;
  };
  int major = get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  int minor = get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  multiprocessors = get(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  chip = findChip(10 * major + minor).value_or("");
  if (chip.empty())
    fail(device, " has compute capability ", major, ".", minor,
         ", and dsx needs 8.0 (A100) or later; use a newer GPU, or the CPU");
  driver.check(driver.cuDevicePrimaryCtxRetain(&context, handle), action);
}

Gpu::~Gpu() { driver.cuDevicePrimaryCtxRelease(handle); }

// It does not throw, so destructors can use it. The next call will fail too.
Gpu::Scope::Scope(const Gpu &gpu)
    : driver(gpu.driver),
      pushed(driver.cuCtxPushCurrent(gpu.context) == CUDA_SUCCESS) {}

Gpu::Scope::~Scope() {
  CUcontext popped = nullptr;
  if (pushed)
    driver.cuCtxPopCurrent(&popped);
}

std::string Gpu::getIdentity() const {
  CUuuid uuid{};
  driver.check(driver.cuDeviceGetUuid(&uuid, handle), "identify the GPU");
  std::string text;
  for (char byte : uuid.bytes)
    text += concat(std::hex, std::setw(2), std::setfill('0'), byte & 0xff);
  return text;
}

CUstream Gpu::getCurrentStream() const {
  c10::impl::VirtualGuardImpl torch(device.type());
  return static_cast<CUstream>(torch.getStream(device).native_handle());
}

CUstream Gpu::createStream(int priority) const {
  Scope scope(*this);
  CUstream stream = nullptr;
  driver.check(driver.cuStreamCreateWithPriority(
                   &stream, CU_STREAM_NON_BLOCKING, priority),
               "create a stream");
  return stream;
}

void Gpu::returnOutgrown(int64_t bytes) const {
  // The allocator has cut smaller blocks from segments that they share.
  constexpr int64_t leastOfOwnSegment = int64_t{10} << 20;
  if (bytes >= leastOfOwnSegment)
    c10::getDeviceAllocator(device.type())->emptyCache();
}

void Gpu::lendArena(int64_t bytes, bool mayWait,
                    const std::function<void(std::byte *)> &body) {
  auto exchange = [&](Arena next) {
    std::scoped_lock lock(mutex);
    return std::exchange(arena, std::move(next));
  };
  Arena lent = exchange({});
  CUstream stream = getCurrentStream();
  // Work that is still queued may use the old one. PyTorch's allocator reuses
  // it only on its own stream, and so after that work.
  if (!lent.memory.defined() || lent.memory.numel() < bytes ||
      lent.stream != stream) {
    int64_t held = lent.memory.defined() ? lent.memory.numel() : 0;
    lent.memory.reset();
    if (held < bytes && mayWait)
      returnOutgrown(held);
    lent = {at::empty({bytes}, at::device(device).dtype(at::kByte)), stream};
  }
  auto giveBack = c10::make_scope_exit([&] { exchange(std::move(lent)); });
  body(static_cast<std::byte *>(lent.memory.data_ptr()));
}

int64_t Gpu::getArenaBytes() {
  std::scoped_lock lock(mutex);
  return arena.memory.defined() ? arena.memory.numel() : 0;
}

void Gpu::releaseArena() {
  std::scoped_lock lock(mutex);
  arena = {};
}

Event::Event(const Gpu &gpu, CUstream stream) : driver(&gpu.driver) {
  CUevent event = nullptr;
  driver->check(driver->cuEventCreate(&event, CU_EVENT_DISABLE_TIMING),
                "create an event");
  handle.reset(event, driver->cuEventDestroy);
  driver->check(driver->cuEventRecord(event, stream), "record an event");
}

void Event::precede(CUstream stream) const {
  driver->check(
      driver->cuStreamWaitEvent(stream, handle.get(), CU_EVENT_WAIT_DEFAULT),
      "make a stream wait");
}

bool Event::isReached() const {
  CUresult result = driver->cuEventQuery(handle.get());
  if (result != CUDA_ERROR_NOT_READY)
    driver->check(result, "finish the GPU's work");
  return result == CUDA_SUCCESS;
}

} // namespace dsx
