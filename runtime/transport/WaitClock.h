// Measures how long a rank waits for other ranks.

#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

namespace dsx {

using Seconds = std::chrono::duration<double>;

/// A point in the work of the host, or of a device, which may be yet to get
/// there.
class Instant {
public:
  virtual ~Instant() = default;
  virtual bool isReached() const = 0;
  virtual void await() const = 0;
  /// Both are reached, and of one kind.
  virtual Seconds since(const Instant &earlier) const = 0;
};

using Timer = std::function<std::unique_ptr<Instant>()>;

std::unique_ptr<Instant> readHostTimer();

/// On a device, a wait counts only for as long as it leaves that idle. Threads
/// may share a clock, and waits that overlap count once.
class WaitClock {
public:
  /// Since the clock was made.
  struct Reading {
    Seconds elapsed{}, waited{};
  };
  /// It gets its reading once its instant is reached.
  struct Mark {
    std::optional<Reading> reading;
  };

  /// Time between instants of different timers is left out.
  void setTimer(Timer given);

  void startWait();
  void endWait();
  std::shared_ptr<Mark> mark();
  /// Nothing if the mark is yet to be reached, unless this `blocks`.
  std::optional<Reading> read(const Mark &mark, bool blocks);

private:
  struct Entry {
    std::unique_ptr<Instant> instant;
    bool followsWait;
    std::shared_ptr<Mark> mark;
  };

  void note(std::shared_ptr<Mark> mark = nullptr);
  void takeFirst();

  std::mutex mutex;
  Timer timer = readHostTimer;
  int waits = 0;
  std::deque<Entry> pending;
  std::unique_ptr<Instant> last;
  Reading total;
};

} // namespace dsx
