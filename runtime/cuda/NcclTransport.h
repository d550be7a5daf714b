// Collectives between GPUs. They run on a stream of their own, joined to
// PyTorch's by events, and a thread watches for errors and for ranks that are
// late. The host waits for neither.

#pragma once

#include "runtime/cuda/Communicator.h"
#include "runtime/cuda/Gpu.h"
#include "runtime/cuda/StoreClient.h"

#include <atomic>
#include <deque>
#include <map>
#include <thread>

namespace dsx {

/// A communication stream of one GPU. Its communicators all use it, and so
/// cannot deadlock each other. They break together, as a collective that hangs
/// holds up all those behind it. So do those of sibling lanes: ncclCommAbort
/// may wait for a kernel on any stream of the GPU.
///
/// Nor can lanes deadlock each other. Each has its own share of the GPU's
/// multiprocessors, so the first kernel of every lane can run; see
/// StreamSimulator.h for what is proved from that.
class Lane {
public:
  Lane(std::shared_ptr<Gpu> gpu, const std::string &ncclPath,
       const Lane *sibling = nullptr);
  Lane(const Lane &) = delete;
  Lane &operator=(const Lane &) = delete;
  ~Lane();

  struct Failure {
    /// The collective that was under way; empty if none was.
    std::string label;
    std::string reason;
  };

  /// Only the first failure is kept.
  void breakDown(Failure cause);
  std::optional<Failure> findFailure();

  const std::shared_ptr<Gpu> gpu;
  const Nccl nccl;
  CUstream stream = nullptr;

private:
  struct Health {
    std::mutex mutex;
    std::optional<Failure> failure;
  };

  /// Shared with the siblings.
  std::shared_ptr<Health> health;
};

class NcclTransport final : public Transport {
public:
  /// Returns once all members have connected. They meet in `store`, whose keys
  /// must be this transport's alone.
  NcclTransport(std::shared_ptr<Lane> lane, Group group,
                c10::intrusive_ptr<c10d::Store> store, Seconds timeout);
  ~NcclTransport() override;

  bool isOnHost() const override { return false; }
  Ticket start(Transfer transfer) override;
  void wait(Ticket ticket, Seconds timeout) override;
  void synchronize() override;
  void reportLateFailure() override;
  void abort(const std::string &reason) override;
  bool isBroken() override { return lane->findFailure().has_value(); }

  /// Lets queued work finish, since peers may need it, and disconnects.
  void close();

private:
  using Clock = std::chrono::steady_clock;

  struct Work {
    Ticket ticket;
    std::string label;
    /// How many collectives came before it; nothing for messages.
    std::optional<uint64_t> number;
    /// The communication stream has got this far, and past it.
    Event begun;
    Event ended;
  };

  /// The wait for other ranks that is under way.
  struct PendingWait {
    std::optional<uint64_t> number;
    Clock::time_point since = Clock::now();
    Clock::time_point lastLook = since;
    bool announced = false;
  };

  Ticket startGroup(std::vector<Message> messages, std::string label) override;
  void connect();
  Ticket enqueue(const std::string &label, std::optional<uint64_t> number,
                 const std::function<void()> &call);
  void awaitOnHost(const std::function<bool()> &isDone);
  void checkPeers(PendingWait &pendingWait);
  std::optional<int> findLateRank(uint64_t number);
  void watch();
  std::optional<Work> retireFinished();
  void throwIfBroken(const std::string &label);

  std::shared_ptr<Lane> lane;
  StoreClient store;
  std::atomic<Seconds> patience;
  std::unique_ptr<Communicator> communicator;

  // Only the thread that starts and waits uses these.
  Ticket started = 0;
  uint64_t collectives = 0;
  std::map<Ticket, Event> unawaited;

  std::mutex mutex;
  std::deque<Work> unfinished;
  std::atomic<bool> stopping = false;
  std::thread watchdog;
};

} // namespace dsx
