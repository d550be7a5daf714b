// Asynchronous collectives and messages among one group of ranks: the interface
// that the host's links and NCCL share.

#pragma once

#include "runtime/program/Program.pb.h"
#include "runtime/transport/Message.h"
#include "runtime/transport/Shares.h"
#include "runtime/transport/WaitClock.h"

#include <chrono>
#include <cstddef>
#include <functional>
#include <string>
#include <vector>

namespace dsx {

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
  /// Each row is shared out by itself, in whole granules of elements. Only a
  /// reduce-scatter or a gather without an input may have these.
  int64_t rows = 1;
  int64_t granule = 1;
  /// A reduce-scatter of floats may scale its sum, and add it to the output. On
  /// a device it can only take the mean.
  double scale = 1;
  bool adds = false;
};

/// The ranks that a transport joins.
struct Group {
  int rank;
  /// The rank in the whole job of each member, for errors.
  std::vector<int> members;
  /// Asked about a member that is late. Returns true to go on waiting.
  std::function<bool(int member)> isExcused;
};

/// Collectives finish in the order they start. After any failure the transport
/// is broken for good, on all its ranks.
///
/// On a device, "after" means on PyTorch's current stream: a collective follows
/// what was queued there before `start`, and precedes what comes after `wait`.
class Transport {
public:
  using Ticket = uint64_t;

  explicit Transport(Group group);
  Transport(const Transport &) = delete;
  Transport &operator=(const Transport &) = delete;
  virtual ~Transport() = default;

  const Group &getGroup() const { return group; }
  int getRank() const { return group.rank; }
  int getRanks() const { return static_cast<int>(group.members.size()); }
  int getMember(int rank) const { return group.members[rank]; }

  /// Whether transfers point to the host's memory, or else to a device's.
  virtual bool isOnHost() const = 0;

  /// Does not wait for the data to move.
  virtual Ticket start(Transfer transfer) = 0;
  /// Starts sends and receives as one group, so that their order cannot
  /// deadlock. Unlike a collective, this concerns only the peers that it names.
  Ticket startMessages(std::vector<Message> messages, std::string label);
  /// Throws dsx::Error, naming the rank at fault and the collective. On a
  /// device it may return before the outcome is known.
  virtual void wait(Ticket ticket, Seconds timeout) = 0;
  /// Blocks until the collectives that were awaited have really ended, and
  /// throws if they failed.
  virtual void synchronize() {}
  /// Throws the failure of a collective whose `wait` has already returned.
  virtual void reportLateFailure() {}

  /// Breaks the transport. After it, no transfer's memory is in use.
  virtual void abort(const std::string &reason) = 0;
  virtual bool isBroken() = 0;

  Shares divide(const Transfer &transfer) const;
  /// The bytes that `transfer` takes from this rank to the others.
  int64_t countBytesSent(const Transfer &transfer) const;

protected:
  /// All of `messages` have bytes, and another rank for their peer.
  virtual Ticket startGroup(std::vector<Message> messages,
                            std::string label) = 0;

  std::string describeLateness(int rank, Seconds timeout) const;
  std::string describeFailure(const std::string &label,
                              const std::string &reason) const;

private:
  Group group;
};

} // namespace dsx
