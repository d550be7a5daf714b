// How the double of NCCL moves bytes, among threads or processes. As with NCCL,
// a send ends only once it is being received, and a peer that has gone is
// waited for without end.

#pragma once

#include "runtime/transport/SharedSegment.h"

#include <atomic>
#include <cstdint>
#include <span>

namespace dsx::doubles {

struct Parcel {
  bool sent;
  int peer;
  std::byte *data;
  int64_t bytes;
  /// Sums up the call that it is part of. Both ends must have the same.
  uint64_t stamp;
};

class Wires {
public:
  /// Makes wires that last as long as the process, and returns their address.
  static std::string lay();

  Wires(const std::string &address, int rank, int ranks, int device);

  bool haveAllJoined() const;
  /// Whether two ranks have one device, or disagree on how many they are.
  bool areMisused() const;

  /// Moves all parcels at once. Returns false if `stop` was set first.
  bool move(std::span<const Parcel> parcels, const std::atomic<bool> &stop);

private:
  struct Board;

  std::unique_ptr<SharedSegment> segment;
  Board &board;
  int rank;
  int ranks;
};

} // namespace dsx::doubles
