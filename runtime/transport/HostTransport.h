// Collectives on host memory, over any link. This is where a dead or late peer
// becomes an error.

#pragma once

#include "runtime/transport/Link.h"
#include "runtime/transport/Transport.h"

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

namespace dsx {

/// Between a waiting rank's requests to the store, which all ranks share.
Seconds findStoreInterval(Seconds timeout);

/// For a link on which the peer that a rank waits for may itself be waiting.
struct WaitLog {
  /// Says whom this rank has been waiting for, to hold for so many seconds.
  std::function<void(int awaited, double seconds)> announce;
  /// The rank at the end of the chain of waits that starts with `awaited`.
  std::function<int(int awaited)> trace;
};

class HostTransport final : public Transport {
public:
  /// With `worker`, a thread moves data while the caller computes. Without,
  /// data moves inside `wait`, and the link must poll `Watch::onIdle`.
  HostTransport(std::unique_ptr<Link> link, Group group, bool worker,
                WaitLog log = {});
  ~HostTransport() override;

  bool isOnHost() const override { return true; }
  Ticket start(Transfer transfer) override;
  void wait(Ticket ticket, Seconds timeout) override;
  void abort(const std::string &reason) override;
  bool isBroken() override;

private:
  struct Job {
    std::string label;
    std::function<void()> run;
  };

  Ticket startGroup(std::vector<Message> messages, std::string label) override;
  Ticket enqueue(Job job);
  void perform(const Transfer &transfer);
  void runNext(std::unique_lock<std::mutex> &lock);
  void work();
  void checkDeadline();
  void breakLink(const std::string &reason);

  std::unique_ptr<Link> link;
  Watch watch;
  WaitLog log;

  // Only the thread that calls `wait` uses these.
  std::chrono::steady_clock::time_point waitingSince;
  Seconds patience{};
  /// Into the wait: when to look for a late rank, and to write to the log.
  Seconds nextVerdict{}, nextEntry{};
  int lastAwaited = -1, suspect = -1;

  std::mutex mutex;
  std::condition_variable changed;
  /// The front stays in the queue while it runs.
  std::deque<Job> queue;
  Ticket started = 0;
  Ticket finished = 0;
  bool running = false;
  bool stopping = false;
  /// Empty until the transport breaks.
  std::string failure;
  std::thread worker;
};

} // namespace dsx
