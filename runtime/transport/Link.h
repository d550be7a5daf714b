// The narrow interface that a way of moving bytes implements. Every collective
// is a gather, a reduction, or one after the other. Its steps block.

#pragma once

#include "runtime/transport/Message.h"
#include "runtime/transport/Shares.h"
#include "runtime/transport/Sum.h"

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

namespace dsx {

/// Lets the owner of a link see what a step is waiting for, and end the wait.
struct Watch {
  /// The peer that the step last waited for.
  std::atomic<int> awaited = 0;
  /// If set, a link that can polls it while blocked. It may throw.
  std::function<void()> onIdle;
};

/// Thrown by a step when a peer is gone.
struct PeerLost : std::exception {
  explicit PeerLost(int peer) : peer(peer) {}
  int peer;
};

class Link {
public:
  Link(int rank, int ranks) : rank(rank), ranks(ranks) {}
  Link(const Link &) = delete;
  Link &operator=(const Link &) = delete;
  virtual ~Link() = default;

  /// Fills in all pieces of `whole`. The rank's own comes from `piece`, or is
  /// in place if that is null.
  virtual void gather(const std::byte *piece, std::byte *whole,
                      const Shares &shares, Watch &watch) = 0;

  /// Writes the sum over all ranks of the rank's piece of `whole` to `piece`,
  /// which may be that very piece. Terms are added in the order of the ranks.
  virtual void reduce(const std::byte *whole, std::byte *piece,
                      const Shares &shares, const Summation &how,
                      Watch &watch) = 0;

  /// `output` may be `input`.
  virtual void allReduce(const std::byte *input, std::byte *output,
                         const Shares &shares, const Summation &how,
                         Watch &watch) {
    reduce(input, output + shares.bounds[rank], shares, how, watch);
    gather(nullptr, output, shares, watch);
  }

  /// Moves all `messages` at once, with only their peers taking part.
  virtual void exchange(std::span<const Message> messages, Watch &watch) = 0;

  /// Makes the current and all later steps throw, here and at the peers. May be
  /// called from any thread.
  virtual void close(const std::string &reason) = 0;

  /// Why some rank closed the link, if it did and the link can tell.
  virtual std::string findCloseReason() const = 0;

  const int rank;
  const int ranks;
};

} // namespace dsx
