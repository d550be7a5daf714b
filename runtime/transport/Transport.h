// Asynchronous collectives among one group of ranks, over any link. This is
// where a dead or late peer becomes an error.

#pragma once

#include "runtime/transport/Link.h"

#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace dsx {

using Seconds = std::chrono::duration<double>;

/// One collective. Its memory must stay valid until it has been awaited.
struct Transfer {
  proto::Collective::Kind kind;
  proto::ElementType type;
  /// Null for a gather or broadcast whose data is already in the output.
  const std::byte *input;
  std::byte *output;
  /// The size of the whole tensor, not of a piece.
  int64_t elements;
  /// Names it in errors, such as "all_gather of bucket3".
  std::string label;
};

struct TransportOptions {
  /// The rank in the whole job of each member, for errors.
  std::vector<int> members;
  /// Whether a thread moves data while the caller computes. Without one, data
  /// moves inside `wait`, and the link must poll `Watch::onIdle`.
  bool worker = false;
  /// Asked about a rank that is late. Returns true to go on waiting.
  std::function<bool(int member)> isExcused;
};

/// Collectives finish in the order they start. After any failure the transport
/// is broken for good, on all its ranks.
class Transport {
public:
  using Ticket = uint64_t;

  Transport(std::unique_ptr<Link> link, TransportOptions options);
  Transport(const Transport &) = delete;
  Transport &operator=(const Transport &) = delete;
  ~Transport();

  int getRank() const { return link->rank; }
  int getRanks() const { return link->ranks; }
  int getMember(int rank) const { return options.members[rank]; }

  /// Never blocks.
  Ticket start(Transfer transfer);
  /// Throws dsx::Error, naming the rank at fault and the collective.
  void wait(Ticket ticket, Seconds timeout);
  /// Breaks the transport. On return, no transfer's memory is in use.
  void abort(const std::string &reason);
  bool isBroken();

  /// The bytes that `transfer` takes from this rank to the others.
  int64_t countBytesSent(const Transfer &transfer) const;

private:
  std::vector<int64_t> divide(const Transfer &transfer) const;
  void perform(const Transfer &transfer);
  void runNext(std::unique_lock<std::mutex> &lock);
  void work();
  void checkDeadline();
  void breakLink(const std::string &reason);

  std::unique_ptr<Link> link;
  TransportOptions options;
  Watch watch;

  // Only the thread that calls `wait` uses these.
  std::chrono::steady_clock::time_point waitingSince;
  Seconds patience{};
  Seconds extension{};

  std::mutex mutex;
  std::condition_variable changed;
  /// The front stays in the queue while it runs.
  std::deque<Transfer> queue;
  Ticket started = 0;
  Ticket finished = 0;
  bool running = false;
  bool stopping = false;
  /// Empty until the transport breaks.
  std::string failure;
  std::thread worker;
};

} // namespace dsx
