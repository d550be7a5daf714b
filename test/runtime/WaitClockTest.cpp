// The clock of waits, on a device that the test moves on by hand.

#include "runtime/transport/WaitClock.h"

#include <gtest/gtest.h>

namespace dsx {
namespace {

struct Device {
  /// The time that the next instant gets, and how far the device has come.
  double queued = 0, done = 0;
};

class ScriptedInstant final : public Instant {
public:
  explicit ScriptedInstant(Device &device)
      : device(device), time(device.queued) {}

  bool isReached() const override { return device.done >= time; }
  void await() const override { device.done = std::max(device.done, time); }
  Seconds since(const Instant &earlier) const override {
    EXPECT_TRUE(isReached());
    return Seconds(time - static_cast<const ScriptedInstant &>(earlier).time);
  }

private:
  Device &device;
  double time;
};

struct WaitClockTest : testing::Test {
  WaitClockTest() {
    clock.setTimer([&] { return std::make_unique<ScriptedInstant>(device); });
    clock.mark();
  }

  void at(double time, void (WaitClock::*action)()) {
    device.queued = time;
    (clock.*action)();
  }

  std::pair<double, double> read(const WaitClock::Mark &mark, bool blocks) {
    auto found = clock.read(mark, blocks)
                     .value_or(WaitClock::Reading{Seconds(-1), Seconds(-1)});
    return {found.elapsed.count(), found.waited.count()};
  }

  Device device;
  WaitClock clock;
};

TEST_F(WaitClockTest, AMarkIsReadOnceTheDeviceHasReachedIt) {
  at(1, &WaitClock::startWait);
  at(3, &WaitClock::endWait);
  device.queued = 7;
  auto mark = clock.mark();
  device.done = 5;
  EXPECT_EQ(read(*mark, /*blocks=*/false), std::pair(-1.0, -1.0));
  EXPECT_EQ(device.done, 5);
  EXPECT_EQ(read(*mark, /*blocks=*/true), std::pair(7.0, 2.0));
}

TEST_F(WaitClockTest, WaitsThatOverlapCountOnce) {
  at(1, &WaitClock::startWait);
  at(2, &WaitClock::startWait);
  at(4, &WaitClock::endWait);
  at(5, &WaitClock::endWait);
  EXPECT_EQ(read(*clock.mark(), /*blocks=*/true), std::pair(5.0, 4.0));
}

TEST_F(WaitClockTest, AnotherTimerGoesOnFromTheTotals) {
  at(1, &WaitClock::startWait);
  at(2, &WaitClock::endWait);
  auto before = clock.mark();
  clock.setTimer(readHostTimer);
  EXPECT_EQ(read(*before, /*blocks=*/false), std::pair(2.0, 1.0));
  EXPECT_EQ(read(*clock.mark(), /*blocks=*/false), std::pair(2.0, 1.0));
}

} // namespace
} // namespace dsx
