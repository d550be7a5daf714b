// Places the largest buffers first, each in the tightest gap that it fits.

#include "runtime/program/ArenaPlanner.h"

#include "runtime/program/Sizes.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <unordered_map>

namespace dsx {
namespace {

struct Placed {
  int64_t start;
  int64_t end;
  int first;
  int last;
};

/// The buffers placed so far, filed under each period of instructions that they
/// live in, so that placing one does not look at all the others.
class Timeline {
public:
  void add(const Placed &buffer) {
    for (int at = buffer.first / kPeriod; at <= buffer.last / kPeriod; ++at)
      periods[at].push_back(buffer);
  }

  /// Those that are live at some time with `buffer`, sorted by start.
  std::vector<Placed> findRivals(const Lifetime &buffer) {
    std::vector<Placed> rivals;
    for (int at = buffer.first / kPeriod; at <= buffer.last / kPeriod; ++at) {
      for (const Placed &other : periods[at]) {
        int met = std::max(other.first, buffer.first);
        if (met / kPeriod == at && met <= std::min(other.last, buffer.last))
          rivals.push_back(other);
      }
    }
    std::ranges::sort(rivals, {}, &Placed::start);
    return rivals;
  }

private:
  static constexpr int kPeriod = 128;
  std::unordered_map<int, std::vector<Placed>> periods;
};

int64_t findGap(const std::vector<Placed> &rivals, int64_t bytes) {
  int64_t top = 0;
  int64_t best = -1;
  int64_t bestRoom = std::numeric_limits<int64_t>::max();
  for (const Placed &other : rivals) {
    int64_t room = other.start - top;
    if (room >= bytes && room < bestRoom) {
      best = top;
      bestRoom = room;
    }
    top = std::max(top, other.end);
  }
  return best < 0 ? top : best;
}

} // namespace

std::vector<Lifetime> findLifetimes(const proto::Function &function,
                                    std::span<const int64_t> sizes) {
  std::vector<Lifetime> lifetimes(function.buffers_size(), {0, -1, -1});
  for (int index = 0; index < function.instructions_size(); ++index) {
    const proto::Instruction *user = &function.instructions(index);
    if (user->has_wait())
      user = &function.instructions(user->wait().instruction());
    for (const auto *views : {&user->inputs(), &user->outputs()}) {
      for (int view : *views) {
        int number = function.views(view).buffer();
        const proto::Buffer &buffer = function.buffers(number);
        if (!buffer.has_bytes())
          continue;
        if (lifetimes[number].first < 0)
          lifetimes[number] = {std::max<int64_t>(sizes[buffer.bytes()], 0),
                               index, index};
        lifetimes[number].last = index;
      }
    }
  }
  return lifetimes;
}

ArenaLayout planArena(std::span<const Lifetime> lifetimes) {
  std::vector<size_t> order(lifetimes.size());
  std::iota(order.begin(), order.end(), 0);
  // Among equals, going by first use packs them perfectly.
  std::ranges::sort(order, {}, [&](size_t index) {
    return std::tuple(-lifetimes[index].bytes, lifetimes[index].first, index);
  });

  ArenaLayout layout;
  layout.offsets.resize(lifetimes.size());
  Timeline placed;
  for (size_t index : order) {
    const Lifetime &buffer = lifetimes[index];
    if (buffer.bytes == 0)
      continue;
    int64_t start = findGap(placed.findRivals(buffer), buffer.bytes);
    int64_t end = addSizes(addSizes(start, buffer.bytes), kArenaAlignment - 1) /
                  kArenaAlignment * kArenaAlignment;
    placed.add({start, end, buffer.first, buffer.last});
    layout.offsets[index] = start;
    layout.bytes = std::max(layout.bytes, end);
  }
  return layout;
}

} // namespace dsx
