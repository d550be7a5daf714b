// PyTorch's events as the instants of a WaitClock.

#include "runtime/libtorch/DeviceTimer.h"

#include <c10/core/Event.h>

namespace dsx {
namespace {

class DeviceInstant final : public Instant {
public:
  explicit DeviceInstant(c10::Device device)
      : event(device.type(), kTimedEvent) {
    event.record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  }

  bool isReached() const override { return event.query(); }
  void await() const override {
    if (!isReached())
      event.synchronize();
  }
  Seconds since(const Instant &earlier) const override {
    return std::chrono::duration<double, std::milli>(
        static_cast<const DeviceInstant &>(earlier).event.elapsedTime(event));
  }

private:
  c10::Event event;
};

} // namespace

Timer makeDeviceTimer(c10::Device device) {
  return [device] { return std::make_unique<DeviceInstant>(device); };
}

} // namespace dsx
