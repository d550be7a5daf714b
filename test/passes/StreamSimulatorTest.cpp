// Collectives that all ranks start in one order end, on whatever streams, and
// those that would hang or meet the wrong peer's are refused.

#include "passes/verify/StreamSimulator.h"

#include <gmock/gmock.h>

#include <random>

using namespace dsx;
using testing::HasSubstr;

namespace {

/// Each is awaited before the next one starts.
StreamCommands inTurn(const std::vector<StreamStart> &starts) {
  StreamCommands commands;
  for (const StreamStart &start : starts) {
    commands.emplace_back(start);
    commands.emplace_back(StreamWait{commands.size() - 1});
  }
  return commands;
}

std::string findError(const std::vector<StreamCommands> &ranks) {
  return findStreamFault(ranks).value_or("");
}

} // namespace

TEST(Streams, OneOrderEndsWhereverItsWaitsStand) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::vector<StreamCommands> ranks(2 + random() % 4);
    std::vector<std::vector<size_t>> started(ranks.size());
    for (int number = 0; number < 30; ++number) {
      StreamStart start{
          static_cast<Stream>(random() % kStreams), {}, std::to_string(number)};
      for (int rank = 0; rank < std::ssize(ranks); ++rank)
        if (random() % 2)
          start.ranks.push_back(rank);
      for (int rank : start.ranks) {
        started[rank].push_back(ranks[rank].size());
        ranks[rank].emplace_back(start);
        if (random() % 2)
          ranks[rank].emplace_back(
              StreamWait{started[rank][random() % started[rank].size()]});
      }
    }
    EXPECT_EQ(findError(ranks), "") << seed;
  }
}

TEST(Streams, TwoOrdersEndOnlyOnTwoStreamsWithNoWaitBetween) {
  StreamStart a{Stream::Buckets, {0, 1}, "a"}, b{Stream::Tokens, {0, 1}, "b"};
  EXPECT_EQ(findError({{a, b}, {b, a}}), "");
  EXPECT_EQ(findError({inTurn({a, b}), inTurn({b, a})}),
            "the streams deadlock:\n  rank 0 waits in a\n  rank 1 waits in b");
  b.stream = a.stream;
  EXPECT_EQ(findError({{a, b}, {b, a}}),
            "rank 0 would start a where rank 1 starts b");
}

TEST(Streams, ThreeGroupsCanWaitInACircle) {
  StreamStart a{Stream::Buckets, {0, 1}, "a"}, b{Stream::Buckets, {1, 2}, "b"},
      c{Stream::Buckets, {0, 2}, "c"};
  EXPECT_EQ(findError({{a, c}, {a, b}, {b, c}}), "");
  EXPECT_THAT(findError({{c, a}, {a, b}, {b, c}}), HasSubstr("deadlock"));
  EXPECT_THAT(findError({{a}, {}}), HasSubstr("rank 0 waits in a"));
}
