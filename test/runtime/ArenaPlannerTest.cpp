// Checks the arena planner's promises on random lifetimes.

#include "runtime/program/ArenaPlanner.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

using namespace dsx;

TEST(ArenaPlanner, KeepsLiveBuffersApartAndPacksTightly) {
  constexpr int kSteps = 100;
  for (unsigned seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    auto draw = [&](int limit) { return static_cast<int>(random() % limit); };
    std::vector<Lifetime> buffers;
    std::vector<int64_t> live(kSteps);
    int stride = 1 + draw(64);
    for (int index = 0; index < 120; ++index) {
      int first = draw(kSteps);
      int last = std::min(kSteps - 1, first + draw(index % 4 ? 4 : 60));
      buffers.push_back(
          {draw(8) ? draw(100'000) : 0, first * stride, last * stride});
      for (int step = first; step <= last; ++step)
        live[step] += buffers.back().bytes;
    }

    ArenaLayout layout = planArena(buffers);
    for (size_t a = 0; a < buffers.size(); ++a) {
      int64_t end = layout.offsets[a] + buffers[a].bytes;
      ASSERT_EQ(layout.offsets[a] % kArenaAlignment, 0);
      ASSERT_LE(end, layout.bytes);
      for (size_t b = 0; b < a; ++b) {
        bool together = buffers[a].first <= buffers[b].last &&
                        buffers[b].first <= buffers[a].last;
        bool overlap = std::max(layout.offsets[a], layout.offsets[b]) <
                       std::min(end, layout.offsets[b] + buffers[b].bytes);
        ASSERT_FALSE(together && overlap) << a << " and " << b;
      }
    }
    EXPECT_LE(layout.bytes, *std::ranges::max_element(live) * 13 / 10);
  }
}

TEST(ArenaPlanner, AChainNeedsTwoBuffers) {
  std::vector<Lifetime> chain;
  chain.reserve(50);
  for (int step = 0; step < 50; ++step)
    chain.push_back({1024, step, step + 1});
  EXPECT_EQ(planArena(chain).bytes, 2048);
}
