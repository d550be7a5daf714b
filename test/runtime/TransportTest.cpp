// The conformance suite that every link passes, with a thread for each rank.

#include "runtime/transport/Mesh.h"
#include "runtime/transport/SharedLink.h"
#include "runtime/transport/Sum.h"
#include "test/runtime/LoopbackGroup.h"
#include "test/runtime/ProgramBuilder.h"

#include <numeric>

using namespace dsx;
using namespace std::chrono_literals;
using proto::Collective;

namespace {

constexpr Seconds kPatience(30);
using Shared = std::shared_ptr<Transport>;

template <typename Element>
std::byte *bytesOf(std::vector<Element> &values) {
  return reinterpret_cast<std::byte *>(values.data());
}

/// Values whose sum depends on the order of addition.
float makeTerm(int64_t rank, int64_t index) {
  return 1.0F / static_cast<float>(3 + rank * 7 + index % 1009);
}

std::vector<float> makeTerms(int rank, int64_t count) {
  std::vector<float> terms(count);
  for (int64_t index = 0; index < count; ++index)
    terms[index] = makeTerm(rank, index);
  return terms;
}

std::vector<float> makeSums(int ranks, int64_t first, int64_t count) {
  std::vector<float> sums(count);
  for (int rank = 0; rank < ranks; ++rank)
    for (int64_t index = 0; index < count; ++index)
      sums[index] += makeTerm(rank, first + index);
  return sums;
}

Transfer sumInPlace(std::vector<float> &values) {
  return {Collective::ALL_REDUCE, proto::F32,         bytesOf(values),
          bytesOf(values),        std::ssize(values), "the sum"};
}

class TransportTest : public testing::TestWithParam<std::string> {
protected:
  void onRanks(int ranks, const std::function<void(const Shared &, int)> &body,
               const std::function<bool(int)> &isExcused = nullptr) {
    std::vector<std::unique_ptr<Link>> links;
    auto segment = SharedSegment::create(getSharedLinkBytes(ranks));
    if (GetParam() == "gloo")
      links = makeLoopbackGlooLinks(ranks);
    for (int rank = 0; std::ssize(links) < ranks; ++rank)
      links.push_back(makeSharedLink(
          SharedSegment::open(segment->getAddress(), getSharedLinkBytes(ranks)),
          rank, ranks, GetParam() == "shm"));
    TransportOptions options{std::vector<int>(ranks), GetParam() != "shm",
                             isExcused};
    std::iota(options.members.begin(), options.members.end(), 0);
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank)
      threads.emplace_back(
          body, std::make_shared<Transport>(std::move(links[rank]), options),
          rank);
  }
};

} // namespace

TEST_P(TransportTest, MovesExactBitsAtAllSizes) {
  for (int ranks = 1; ranks <= 4; ++ranks) {
    onRanks(ranks, [&](const Shared &transport, int rank) {
      for (int64_t piece : {0, 1, 5, 32'768, 600'001}) {
        int64_t whole = piece * ranks;
        std::vector<float> terms = makeTerms(rank, whole);
        std::vector<float> scattered(piece);
        std::vector<float> gathered(whole);
        std::vector<float> summed = makeTerms(rank, piece);
        std::vector<float> copied = makeTerms(rank, piece);
        // All are in flight at once; the gather reads what the first one
        // writes.
        Transport::Ticket first =
            transport->start({Collective::REDUCE_SCATTER, proto::F32,
                              bytesOf(terms), bytesOf(scattered), whole, ""});
        transport->start({Collective::ALL_GATHER, proto::F32,
                          bytesOf(scattered), bytesOf(gathered), whole, ""});
        transport->start(sumInPlace(summed));
        transport->wait(
            transport->start({Collective::BROADCAST, proto::F32,
                              bytesOf(copied), bytesOf(copied), piece, ""}),
            kPatience);
        transport->wait(first, kPatience);
        EXPECT_TRUE(scattered == makeSums(ranks, rank * piece, piece));
        EXPECT_TRUE(gathered == makeSums(ranks, 0, whole));
        EXPECT_TRUE(summed == makeSums(ranks, 0, piece));
        EXPECT_TRUE(copied == makeTerms(0, piece));
      }
    });
  }
}

TEST_P(TransportTest, CountsBytes) {
  onRanks(3, [](const Shared &transport, int rank) {
    auto count = [&](Collective::Kind kind) {
      return transport->countBytesSent({kind, proto::F16, {}, {}, 30, ""});
    };
    EXPECT_EQ(count(Collective::ALL_GATHER), 40);
    EXPECT_EQ(count(Collective::REDUCE_SCATTER), 40);
    EXPECT_EQ(count(Collective::ALL_REDUCE), 80);
    EXPECT_EQ(count(Collective::BROADCAST), rank == 0 ? 120 : 0);
  });
}

TEST_P(TransportTest, NamesALateRankAndStaysBroken) {
  onRanks(2, [](const Shared &transport, int rank) {
    std::vector<float> values(10);
    for (int attempt = 0; rank == 0 && attempt < 2; ++attempt) {
      Transport::Ticket ticket = transport->start(sumInPlace(values));
      EXPECT_THAT([&] { transport->wait(ticket, 100ms); },
                  failsWith("the sum failed on rank 0: rank 1 did not arrive"));
      EXPECT_TRUE(transport->isBroken());
    }
  });
}

TEST_P(TransportTest, WaitsForAnExcusedRank) {
  auto body = [](const Shared &transport, int rank) {
    std::this_thread::sleep_for(rank * 300ms);
    std::vector<float> values{1};
    transport->wait(transport->start(sumInPlace(values)), 50ms);
    EXPECT_EQ(values[0], 2);
  };
  onRanks(2, body, [](int) { return true; });
}

TEST_P(TransportTest, AnAbortReachesThePeers) {
  onRanks(3, [](const Shared &transport, int rank) {
    if (rank == 2)
      return transport->abort("rank 2 gave up");
    std::vector<float> values(10);
    Transport::Ticket ticket = transport->start(sumInPlace(values));
    EXPECT_THAT([&] { transport->wait(ticket, kPatience); },
                failsWith("rank 2"));
  });
}

TEST_P(TransportTest, AMismatchRaisesEverywhereAndMovesNothing) {
  onRanks(3, [](const Shared &transport, int rank) {
    Mesh mesh(transport, 1, kPatience);
    std::vector<float> values(rank == 1 ? 5 : 4, 1);
    EXPECT_THAT([&] { mesh.run(Mesh::kWorld, sumInPlace(values)); },
                failsWith("rank 1, model 1: the sum"));
    values.resize(4);
    mesh.run(Mesh::kWorld, sumInPlace(values));
    EXPECT_EQ(values[3], 3);
  });
}

INSTANTIATE_TEST_SUITE_P(, TransportTest,
                         testing::Values("shm", "shm_worker", "gloo"),
                         [](const auto &info) { return info.param; });

TEST(Sum, AddsSixteenBitFloatsInThirtyTwoBits) {
  // In bfloat16, 256 + 1 rounds back to 256; 256 + 1 + 1 is 258.
  std::vector<uint16_t> big{0x4380};
  std::vector<uint16_t> one{0x3f80};
  std::vector<const std::byte *> terms{bytesOf(big), bytesOf(one),
                                       bytesOf(one)};
  addTerms(proto::BF16, terms, bytesOf(big), 2);
  EXPECT_EQ(big[0], 0x4381);
}

TEST(SharedSegment, OpensOnlyTheSegmentThatItsAddressNames) {
  auto segment = SharedSegment::create(4096);
  EXPECT_THAT([&] { SharedSegment::open(segment->getAddress() + "0", 4096); },
              failsWith("different hosts"));
}
