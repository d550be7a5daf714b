// Places the largest buffers first, each in the tightest gap that it fits.

#include "runtime/executor/ArenaPlanner.h"

#include "runtime/program/Sizes.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace dsx {
namespace {

struct Placed {
  int64_t start;
  int64_t end;
  int first;
  int last;
};

/// `placed` is sorted by start.
int64_t findGap(const std::vector<Placed> &placed, const Lifetime &buffer) {
  int64_t top = 0;
  int64_t best = -1;
  int64_t bestRoom = std::numeric_limits<int64_t>::max();
  for (const Placed &other : placed) {
    if (other.last < buffer.first || buffer.last < other.first)
      continue;
    int64_t room = other.start - top;
    if (room >= buffer.bytes && room < bestRoom) {
      best = top;
      bestRoom = room;
    }
    top = std::max(top, other.end);
  }
  return best < 0 ? top : best;
}

} // namespace

ArenaLayout planArena(std::span<const Lifetime> lifetimes) {
  std::vector<size_t> order(lifetimes.size());
  std::iota(order.begin(), order.end(), 0);
  // Among equals, going by first use packs them perfectly.
  std::ranges::sort(order, {}, [&](size_t index) {
    return std::tuple(-lifetimes[index].bytes, lifetimes[index].first, index);
  });

  ArenaLayout layout;
  layout.offsets.resize(lifetimes.size());
  std::vector<Placed> placed;
  for (size_t index : order) {
    const Lifetime &buffer = lifetimes[index];
    if (buffer.bytes == 0)
      continue;
    int64_t start = findGap(placed, buffer);
    int64_t end = addSizes(addSizes(start, buffer.bytes), kArenaAlignment - 1) /
                  kArenaAlignment * kArenaAlignment;
    placed.insert(std::ranges::upper_bound(placed, start, {}, &Placed::start),
                  {start, end, buffer.first, buffer.last});
    layout.offsets[index] = start;
    layout.bytes = std::max(layout.bytes, end);
  }
  return layout;
}

} // namespace dsx
