// Moves data in rounds through a ring of slots for each rank. In a round every
// rank fills its next slot and reads the others'. The rings are small enough to
// stay in cache, so the extra copy never goes to main memory.
//
// Messages concern only two ranks, so each ordered pair has a ring of its own.

#include "runtime/transport/SharedLink.h"

#include "runtime/program/Error.h"
#include "runtime/transport/Sum.h"

#include <linux/futex.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <array>
#include <chrono>
#include <climits>
#include <csignal>
#include <cstring>
#include <set>
#include <thread>
#include <vector>

using namespace std::chrono_literals;

// Headers from before Linux 5.3 lack it. It is the same on all processors.
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif

namespace dsx {
namespace {

constexpr int64_t kSlots = 8;
constexpr int64_t kSlotBytes = int64_t{128} << 10;
constexpr int64_t kChannelSlots = 4;
constexpr int64_t kCacheLine = 64;
/// A larger tensor would have left the caches by the time it is used.
constexpr int64_t kMostCachedBytes = int64_t{64} << 20;

/// A count of rounds that one rank advances and others sleep on. It wraps.
struct alignas(kCacheLine) Counter {
  std::atomic<uint32_t> value;
  std::atomic<uint32_t> sleepers;

  bool hasReached(uint32_t round) const {
    return static_cast<int32_t>(value.load() - round) >= 0;
  }

  void advance() {
    ++value;
    if (sleepers.load() != 0)
      syscall(SYS_futex, &value, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  /// Returns early at times, so that the caller can look for faults.
  void sleepUntil(uint32_t round) {
    ++sleepers;
    uint32_t seen = value.load();
    timespec nap{0, std::chrono::nanoseconds(20ms).count()};
    if (!hasReached(round))
      syscall(SYS_futex, &value, FUTEX_WAIT, seen, &nap, nullptr, 0);
    --sleepers;
  }
};

/// The messages from one rank to another. Its slots are in the sender's
/// mailbox.
struct alignas(kCacheLine) Channel {
  std::atomic<uint32_t> filled;
  std::atomic<uint32_t> read;
  /// The size of the whole message that each slot holds a part of.
  std::array<int64_t, kChannelSlots> sizes;
};

/// What one rank writes.
struct Mailbox {
  Counter filled;
  Counter read;
  /// Peers advance it when they have used a channel to or from this rank.
  Counter bell;
  alignas(kCacheLine) std::atomic<pid_t> process;
  std::atomic<bool> closed;
  std::array<char, 1024> reason;
  alignas(4096) std::array<std::array<std::byte, kSlotBytes>, kSlots> slots;
  /// Divided among the channels to the peers.
  std::array<std::array<std::byte, kSlotBytes>, kChannelSlots> outgoing;
};

/// Whether a process has ended, even if its parent has not yet collected it.
bool hasExited(pid_t process) {
  Descriptor handle(static_cast<int>(syscall(SYS_pidfd_open, process, 0)));
  // An older kernel tells only of one that has been collected.
  if (handle.get() < 0)
    return kill(process, 0) < 0 && errno == ESRCH;
  pollfd request{handle.get(), POLLIN, 0};
  return poll(&request, 1, 0) > 0;
}

/// The processor's own prefetching stops at each page, and a slot is too short
/// for memcpy to switch to its way for large copies.
void copyPrefetching(const std::byte *from, int64_t bytes, std::byte *to) {
  constexpr int64_t kAhead = 2048;
  int64_t done = 0;
  for (; done + kAhead + kCacheLine <= bytes; done += kCacheLine) {
    __builtin_prefetch(from + done + kAhead, /*write=*/0, /*locality=*/2);
    __builtin_prefetch(to + done + kAhead, /*write=*/1, /*locality=*/2);
    std::memcpy(to + done, from + done, kCacheLine);
    // Keeps the compiler from joining the copies into one call.
    std::atomic_signal_fence(std::memory_order_seq_cst);
  }
  std::copy_n(from + done, bytes - done, to + done);
}

/// Writes past the caches, which saves reading what is overwritten.
void copyStreaming(const std::byte *from, int64_t bytes, std::byte *to) {
  int64_t done = 0;
#ifdef __SSE2__
  constexpr int64_t kVector = sizeof(__m128i);
  if (reinterpret_cast<uintptr_t>(to) % kVector == 0)
    for (; done + kVector <= bytes; done += kVector)
      _mm_stream_si128(
          reinterpret_cast<__m128i *>(to + done),
          _mm_loadu_si128(reinterpret_cast<const __m128i *>(from + done)));
  _mm_sfence();
#endif
  std::copy_n(from + done, bytes - done, to + done);
}

/// Copies the part of the owner's piece that a round moves.
void copyOut(const std::byte *whole, const Shares &shares, int owner,
             int64_t round, int64_t partBytes, std::byte *slot) {
  shares.forEachRun(owner, round * partBytes, partBytes, [&](Shares::Run run) {
    copyPrefetching(whole + run.inWhole, run.bytes, slot + run.inPart);
  });
}

class SharedLink final : public Link {
public:
  SharedLink(std::shared_ptr<SharedSegment> memory, int rank, int ranks,
             bool spin)
      : Link(rank, ranks), segment(std::move(memory)), spin(spin),
        boxes(reinterpret_cast<Mailbox *>(segment->getData()), ranks),
        channels(reinterpret_cast<Channel *>(boxes.data() + ranks)),
        terms(ranks) {
    boxes[rank].process = getpid();
  }

  void gather(const std::byte *piece, std::byte *whole, const Shares &shares,
              Watch &watch) override {
    auto copy = shares.getLongest() * ranks > kMostCachedBytes
                    ? copyStreaming
                    : copyPrefetching;
    auto copyIn = [&](int owner, int64_t round) {
      shares.forEachRun(owner, round * kSlotBytes, kSlotBytes,
                        [&](Shares::Run run) {
                          copy(getSlot(owner, round) + run.inPart, run.bytes,
                               whole + run.inWhole);
                        });
    };
    auto fill = [&](int64_t round) {
      std::byte *slot = getSlot(rank, round);
      if (!piece)
        return copyOut(whole, shares, rank, round, kSlotBytes, slot);
      // Part by part, so that the second copy reads from the cache.
      int64_t start = round * kSlotBytes;
      shares.forEachRun(rank, start, kSlotBytes, [&](Shares::Run run) {
        copyPrefetching(piece + start + run.inPart, run.bytes,
                        slot + run.inPart);
      });
      copyIn(rank, round);
    };
    auto read = [&](int64_t round) {
      for (int peer = 0; peer < ranks; ++peer)
        if (peer != rank)
          copyIn(peer, round);
    };
    runRounds(shares, kSlotBytes, watch, fill, read);
  }

  void reduce(const std::byte *whole, std::byte *piece, const Shares &shares,
              const Summation &how, Watch &watch) override {
    // A slot has a part for each peer, in the order of the ranks.
    int64_t part = getPartBytes();
    auto getPart = [&](int from, int to, int64_t round) {
      return getSlot(from, round) + (to - (to > from)) * part;
    };
    auto fill = [&](int64_t round) {
      for (int peer = 0; peer < ranks; ++peer)
        if (peer != rank)
          copyOut(whole, shares, peer, round, part, getPart(rank, peer, round));
    };
    auto read = [&](int64_t round) {
      shares.forEachRun(rank, round * part, part, [&](Shares::Run run) {
        for (int peer = 0; peer < ranks; ++peer)
          terms[peer] = peer == rank ? whole + run.inWhole
                                     : getPart(peer, rank, round) + run.inPart;
        addTerms(how, terms, piece + round * part + run.inPart, run.bytes);
      });
    };
    runRounds(shares, part, watch, fill, read);
  }

  void exchange(std::span<const Message> messages, Watch &watch) override {
    std::vector<int64_t> done(messages.size());
    while (true) {
      uint32_t rung = boxes[rank].bell.value;
      // The messages of one channel go in their order.
      std::set<std::pair<int, Message::Kind>> blocked;
      for (size_t index = 0; index < messages.size(); ++index) {
        const Message &message = messages[index];
        if (!blocked.contains({message.peer, message.kind}) &&
            !advance(message, done[index]))
          blocked.emplace(message.peer, message.kind);
      }
      if (blocked.empty())
        return;
      await(blocked.begin()->first, boxes[rank].bell, rung + 1, watch);
    }
  }

  void close(const std::string &reason) override {
    if (!findCloseReason().empty())
      return;
    Mailbox &own = boxes[rank];
    reason.copy(own.reason.data(), own.reason.size() - 1);
    own.closed = true;
  }

  std::string findCloseReason() const override {
    for (const Mailbox &box : boxes)
      if (box.closed)
        return box.reason.data();
    return {};
  }

private:
  /// One peer's share of a slot.
  int64_t getPartBytes() const {
    return kSlotBytes / (ranks - 1) / kCacheLine * kCacheLine;
  }

  /// Moves as much as the channel allows. Returns whether that was the rest.
  bool advance(const Message &message, int64_t &done) {
    bool sends = message.kind == Message::Kind::Send;
    int from = sends ? rank : message.peer, to = sends ? message.peer : rank;
    Channel &channel = channels[from * ranks + to];
    std::atomic<uint32_t> &own = sends ? channel.filled : channel.read;
    while (done < message.bytes) {
      if (channel.filled - channel.read == (sends ? kChannelSlots : 0))
        return false;
      size_t slot = own % kChannelSlots;
      std::byte *part = boxes[from].outgoing[slot].data() +
                        (to - (to > from)) * getPartBytes();
      int64_t bytes = std::min(getPartBytes(), message.bytes - done);
      if (sends)
        channel.sizes[slot] = message.bytes;
      else if (channel.sizes[slot] != message.bytes)
        fail("a message of ", channel.sizes[slot], " bytes came where one of ",
             message.bytes, " was due");
      std::byte *data = message.data + done;
      std::copy_n(sends ? data : part, bytes, sends ? part : data);
      done += bytes;
      ++own;
      boxes[message.peer].bell.advance();
    }
    return true;
  }

  std::byte *getSlot(int owner, int64_t round) {
    return boxes[owner].slots[(roundsBefore + round) % kSlots].data();
  }

  /// Fills slots half a ring ahead of reading, so that neither side stalls when
  /// the other falters.
  template <typename Fill, typename Read>
  void runRounds(const Shares &shares, int64_t partBytes, Watch &watch,
                 Fill fill, Read read) {
    int64_t rounds = (shares.getLongest() + partBytes - 1) / partBytes;
    int64_t filled = 0;
    for (int64_t round = 0; round < rounds; ++round) {
      for (; filled < std::min(rounds, round + kSlots / 2); ++filled) {
        awaitPeers(&Mailbox::read, filled + 1 - kSlots, watch);
        fill(filled);
        boxes[rank].filled.advance();
      }
      awaitPeers(&Mailbox::filled, round + 1, watch);
      read(round);
      boxes[rank].read.advance();
    }
    roundsBefore += rounds;
  }

  void awaitPeers(Counter Mailbox::*counter, int64_t rounds, Watch &watch) {
    auto goal = static_cast<uint32_t>(roundsBefore + rounds);
    for (int peer = 0; peer < ranks; ++peer)
      if (peer != rank && !(boxes[peer].*counter).hasReached(goal))
        await(peer, boxes[peer].*counter, goal, watch);
  }

  void await(int peer, Counter &counter, uint32_t goal, Watch &watch) {
    watch.awaited = peer;
    // Waking a core takes longer than most of these waits last.
    auto restAt = std::chrono::steady_clock::now() + 500us;
    while (spin && !counter.hasReached(goal) &&
           std::chrono::steady_clock::now() < restAt)
      std::this_thread::yield();
    while (!counter.hasReached(goal)) {
      counter.sleepUntil(goal);
      if (counter.hasReached(goal))
        return;
      if (watch.onIdle)
        watch.onIdle();
      // A peer may do its part and leave, so the counter has the last word.
      pid_t process = boxes[peer].process;
      bool lost =
          !findCloseReason().empty() || (process != 0 && hasExited(process));
      if (lost && !counter.hasReached(goal))
        throw PeerLost(peer);
    }
  }

  std::shared_ptr<SharedSegment> segment;
  bool spin;
  std::span<Mailbox> boxes;
  /// By sender, and then by receiver.
  Channel *channels;
  std::vector<const std::byte *> terms;
  /// The rounds of all earlier steps, on which all ranks agree.
  int64_t roundsBefore = 0;
};

} // namespace

size_t getSharedLinkBytes(int ranks) {
  if (ranks < 1 || ranks > kSlotBytes / kCacheLine)
    fail("shared memory cannot join ", ranks, " ranks");
  return ranks * (sizeof(Mailbox) + ranks * sizeof(Channel));
}

std::unique_ptr<Link> makeSharedLink(std::shared_ptr<SharedSegment> segment,
                                     int rank, int ranks, bool spin) {
  return std::make_unique<SharedLink>(std::move(segment), rank, ranks, spin);
}

} // namespace dsx
