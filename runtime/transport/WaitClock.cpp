// Notes an instant at each end of a wait, and adds them up as they are reached.

#include "runtime/transport/WaitClock.h"

namespace dsx {
namespace {

class HostInstant final : public Instant {
public:
  bool isReached() const override { return true; }
  void await() const override {}
  Seconds since(const Instant &earlier) const override {
    return time - static_cast<const HostInstant &>(earlier).time;
  }

private:
  std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
};

} // namespace

std::unique_ptr<Instant> readHostTimer() {
  return std::make_unique<HostInstant>();
}

void WaitClock::setTimer(Timer given) {
  std::scoped_lock lock(mutex);
  while (!pending.empty())
    takeFirst();
  last = nullptr;
  timer = std::move(given);
}

void WaitClock::takeFirst() {
  auto &[instant, followsWait, mark] = pending.front();
  instant->await();
  // Work on another stream may have ended sooner.
  Seconds passed =
      last ? std::max(instant->since(*last), Seconds()) : Seconds();
  total.elapsed += passed;
  if (followsWait)
    total.waited += passed;
  if (mark)
    mark->reading = total;
  last = std::move(instant);
  pending.pop_front();
}

void WaitClock::note(std::shared_ptr<Mark> mark) {
  pending.push_back({timer(), waits > 0, std::move(mark)});
  while (!pending.empty() && pending.front().instant->isReached())
    takeFirst();
}

void WaitClock::startWait() {
  std::scoped_lock lock(mutex);
  note();
  ++waits;
}

void WaitClock::endWait() {
  std::scoped_lock lock(mutex);
  note();
  --waits;
}

std::shared_ptr<WaitClock::Mark> WaitClock::mark() {
  std::scoped_lock lock(mutex);
  auto made = std::make_shared<Mark>();
  note(made);
  return made;
}

std::optional<WaitClock::Reading> WaitClock::read(const Mark &mark,
                                                  bool blocks) {
  std::scoped_lock lock(mutex);
  while (!mark.reading && !pending.empty() &&
         (blocks || pending.front().instant->isReached()))
    takeFirst();
  return mark.reading;
}

} // namespace dsx
