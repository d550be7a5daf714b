// Tests the tree that carries a large job's headers, with a thread a rank.

#include "runtime/transport/TreeLink.h"
#include "runtime/program/Error.h"
#include "runtime/transport/HostTransport.h"
#include "runtime/transport/Mesh.h"
#include "test/runtime/LoopbackGroup.h"

#include <gmock/gmock.h>

#include <numeric>

namespace dsx {
namespace {

constexpr Seconds kTreePatience(30);

/// `awaits` stands in for the store.
void onTree(
    int ranks,
    const std::function<void(const std::shared_ptr<Transport> &, int)> &body) {
  std::vector<std::unique_ptr<Link>> links = makeLoopbackTreeLinks(ranks);
  std::vector<std::atomic<int>> awaits(ranks);
  std::ranges::fill(awaits, -1);
  std::vector<int> members(ranks);
  std::iota(members.begin(), members.end(), 0);
  auto trace = [&](int late) {
    for (int steps = 0; steps < ranks && awaits[late] >= 0; ++steps)
      late = awaits[late];
    return late;
  };
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    threads.emplace_back([&, rank] {
      WaitLog log{[&](int awaited, double) { awaits[rank] = awaited; }, trace};
      body(std::make_shared<HostTransport>(std::move(links[rank]),
                                           Group{rank, members, nullptr},
                                           /*worker=*/true, log),
           rank);
    });
}

TEST(TreeLink, JoinsAllRanksWithFewNeighbours) {
  for (int ranks : {1, 2, 5, 6, 22, 1000}) {
    size_t ends = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      std::vector<int> neighbours = listTreeNeighbours(rank, ranks);
      ends += neighbours.size();
      EXPECT_LE(neighbours.size(), 5);
      for (int peer : neighbours)
        EXPECT_THAT(listTreeNeighbours(peer, ranks), testing::Contains(rank));
    }
    EXPECT_EQ(ends, 2 * (ranks - 1));
  }
}

TEST(TreeLink, GathersAddsAndBroadcasts) {
  using proto::Collective;
  for (int ranks : {2, 7, 23}) {
    onTree(ranks, [&](const std::shared_ptr<Transport> &tree, int rank) {
      auto run = [&](Collective::Kind kind, int *input, int *output) {
        tree->wait(
            tree->start({kind, proto::I32, reinterpret_cast<std::byte *>(input),
                         reinterpret_cast<std::byte *>(output), ranks, ""}),
            kTreePatience);
      };
      std::vector<int> all(ranks), expected(ranks);
      std::iota(expected.begin(), expected.end(), 0);
      run(Collective::ALL_GATHER, &rank, all.data());
      EXPECT_EQ(all, expected);
      int piece = 0;
      run(Collective::REDUCE_SCATTER, all.data(), &piece);
      EXPECT_EQ(piece, rank * ranks);
      std::ranges::fill(all, rank);
      run(Collective::ALL_REDUCE, all.data(), all.data());
      EXPECT_THAT(all, testing::Each(ranks * (ranks - 1) / 2));
      std::iota(all.begin(), all.end(), rank);
      run(Collective::BROADCAST, all.data(), all.data());
      EXPECT_EQ(all, expected);
    });
  }
}

TEST(TreeLink, AHandshakeTellsAnyOneRankThatDiffers) {
  constexpr int ranks = 11;
  onTree(ranks, [&](const std::shared_ptr<Transport> &tree, int rank) {
    Mesh mesh(tree, 1, kTreePatience);
    auto propose = [&](int64_t term) {
      return mesh.propose("reads", 7, {term, 0, 0, 0})
          .value_or(std::vector<Handshake::Terms>());
    };
    for (int odd = 1; odd < ranks; ++odd)
      EXPECT_THAT([&] { mesh.agree(rank == odd ? "reads" : "steps", 0); },
                  testing::ThrowsMessage<Error>(testing::HasSubstr(
                      concat("rank ", odd, ", model 1: reads"))));
    EXPECT_EQ(propose(3).size(), 1);
    EXPECT_EQ(propose(rank).at(9)[0], 9);
  });
}

TEST(TreeLink, AllRanksNameOneThatIsLateOrAborts) {
  for (int odd : {0, 7, 22}) {
    for (bool aborts : {false, true}) {
      onTree(23, [&](const std::shared_ptr<Transport> &tree, int rank) {
        if (rank == odd)
          return aborts ? tree->abort("it has no disk") : void();
        Mesh mesh(tree, 1, aborts ? kTreePatience : Seconds(1));
        std::string cause =
            aborts ? "it has no disk" : concat("rank ", odd, " did not arrive");
        EXPECT_THAT([&] { mesh.agree("steps", 0); },
                    testing::ThrowsMessage<Error>(testing::HasSubstr(cause)));
      });
    }
  }
}

} // namespace
} // namespace dsx
