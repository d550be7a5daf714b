// Gives PyTorch the device's streams, events and allocators.

#include "test/gpu/doubles/TorchDevice.h"

#include "runtime/libtorch/DeviceTimer.h"
#include "test/gpu/doubles/Controls.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <bit>
#include <chrono>
#include <memory>

namespace dsx::doubles {
namespace {

thread_local c10::DeviceIndex currentDevice = 0;
thread_local std::array<c10::StreamId, kDevices> currentStreams{};

Stream &findStream(const c10::Stream &stream) {
  static std::mutex mutex;
  static auto &others = *new std::map<std::pair<int, c10::StreamId>, Stream>;
  int device = static_cast<uint8_t>(stream.device_index());
  if (stream.id() == 0)
    return Stream::getDefault(device);
  std::scoped_lock lock(mutex);
  return others.try_emplace({device, stream.id()}, device).first->second;
}

/// A job of its own notes when the stream gets to an event that keeps time.
struct Event {
  using Clock = std::chrono::steady_clock;

  Mark mark;
  std::shared_ptr<Clock::time_point> time;
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
public:
  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override {
    return {kDeviceType, currentDevice};
  }
  void setDevice(c10::Device device) const override {
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    currentDevice = device.has_index() ? device.index() : currentDevice;
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override {
    device = device.has_index() ? device : getDevice();
    return c10::Stream(c10::Stream::UNSAFE, device,
                       currentStreams.at(device.index()));
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<c10::StreamId> made = 100;
    return c10::Stream(c10::Stream::UNSAFE, device, ++made);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::Stream before = getStream(stream.device());
    currentStreams.at(stream.device_index()) = stream.id();
    return before;
  }
  void *getStreamNativeHandle(const c10::Stream stream) const override {
    return stream.id() == 0 ? nullptr : &findStream(stream);
  }

  void record(void **event, const c10::Stream &stream, c10::DeviceIndex,
              c10::EventFlag flag) const override {
    std::shared_ptr<Event::Clock::time_point> time;
    if (flag == kTimedEvent) {
      time = std::make_shared<Event::Clock::time_point>();
      findStream(stream).push("a timed event", [time](const Job &) {
        *time = Event::Clock::now();
      });
    }
    delete static_cast<Event *>(
        std::exchange(*event, new Event{findStream(stream).getMark(), time}));
  }
  double elapsedTime(void *first, void *second,
                     c10::DeviceIndex) const override {
    auto read = [](void *given) {
      const Event &event = *static_cast<Event *>(given);
      TORCH_CHECK(event.time && event.mark.isReached(),
                  "both events must keep time, and be reached");
      return *event.time;
    };
    return std::chrono::duration<double, std::milli>(read(second) - read(first))
        .count();
  }
  void block(void *event, const c10::Stream &stream) const override {
    if (event)
      findStream(stream).follow(static_cast<Event *>(event)->mark);
  }
  bool queryEvent(void *event) const override {
    return !event || static_cast<Event *>(event)->mark.isReached();
  }
  void destroyEvent(void *event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event *>(event);
  }

  void synchronizeEvent(void *event) const override {
    synchronize(static_cast<Event *>(event)->mark);
  }
  void synchronizeStream(const c10::Stream &stream) const override {
    synchronize(findStream(stream).getMark());
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    doubles::synchronizeDevice(device);
  }
};

std::atomic<int64_t> emptyings;

struct DeviceAllocator final : c10::DeviceAllocator {
  bool initialized() override { return true; }
  /// cudaFree waits for all streams.
  void emptyCache(c10::MempoolId_t) override {
    ++emptyings;
    synchronizeDevice(currentDevice);
  }
  void recordStream(const c10::DataPtr &, c10::Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats
  getDeviceStats(c10::DeviceIndex) override {
    return {};
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {}

  c10::DataPtr allocate(size_t bytes) override {
    c10::Device device(kDeviceType, currentDevice);
    auto *data = std::bit_cast<void *>(doubles::allocate(
        getCurrentStream(device), static_cast<int64_t>(bytes)));
    return {
        data, data,
        [](void *address) { release(reinterpret_cast<uintptr_t>(address)); },
        device};
  }
  void copy_data(void *, const void *, size_t) const override {
    TORCH_CHECK(false, "the double does not clone storages");
  }
};

struct PinnedAllocator final : c10::Allocator {
  static void release(void *data) { c10::free_cpu(data); }

  c10::DataPtr allocate(size_t bytes) override {
    void *data = c10::alloc_cpu(bytes);
    return {data, data, release, at::kCPU};
  }
  void copy_data(void *to, const void *from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator *getPinnedMemoryAllocator() const override {
    static auto *allocator = new PinnedAllocator;
    return allocator;
  }
  /// Ops run on the host, and draw there.
  const at::Generator &getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

[[maybe_unused]] const bool kRegistered = [] {
  c10::register_privateuse1_backend("gpu");
  c10::SetAllocator(kDeviceType, &getDeviceAllocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

} // namespace

Stream &getCurrentStream(c10::Device device) {
  return findStream(Guard().getStream(device));
}

c10::Allocator &getDeviceAllocator() {
  static auto *allocator = new DeviceAllocator;
  return *allocator;
}

bool isPinned(const at::Tensor &tensor) {
  return tensor.storage().data_ptr().get_deleter() == PinnedAllocator::release;
}

} // namespace dsx::doubles

int64_t dsxCountEmptyings() { return dsx::doubles::emptyings; }

void dsxUseStream(int device, int number) {
  dsx::doubles::currentStreams.at(device) = number;
}
