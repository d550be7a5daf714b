// The conformance suite that every transport passes, with a thread for each
// rank.

#include "runtime/transport/SharedSegment.h"
#include "runtime/transport/Sum.h"
#include "test/runtime/Devices.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <latch>
#include <thread>

using namespace dsx;
using namespace std::chrono_literals;
using proto::Collective;

namespace {

constexpr Seconds kPatience(30);
using Shared = std::shared_ptr<Transport>;

std::byte *bytesOf(const at::Tensor &values) {
  return static_cast<std::byte *>(values.data_ptr());
}

/// Values whose sum depends on the order of addition. NCCL has an order of its
/// own, but its double keeps to that of the ranks.
at::Tensor makeTerms(int rank, int64_t count) {
  return (at::arange(count) % 1009 + (3 + rank * 7)).reciprocal();
}

at::Tensor makeSums(int ranks, int64_t count) {
  at::Tensor sums = at::zeros({count});
  for (int rank = 0; rank < ranks; ++rank)
    sums += makeTerms(rank, count);
  return sums;
}

Transfer sumInPlace(const at::Tensor &values) {
  return {Collective::ALL_REDUCE, proto::F32,     bytesOf(values),
          bytesOf(values),        values.numel(), "the sum"};
}

Message send(const at::Tensor &values, int peer) {
  return {Message::Kind::Send, peer, bytesOf(values),
          static_cast<int64_t>(values.nbytes())};
}

Message receive(const at::Tensor &values, int peer) {
  return {Message::Kind::Receive, peer, bytesOf(values),
          static_cast<int64_t>(values.nbytes())};
}

class TransportTest : public DeviceTest {
protected:
  static at::Tensor place(int rank, const at::Tensor &values) {
    return values.to(getDevice(GetParam(), rank));
  }

  static void finish(Transport &transport, const at::Tensor &values,
                     Seconds timeout) {
    transport.wait(transport.start(sumInPlace(values)), timeout);
    transport.synchronize();
  }
};

} // namespace

TEST_P(TransportTest, MovesExactBitsAtAllSizes) {
  for (int ranks = 1; ranks <= 4; ++ranks) {
    onRanks(GetParam(), ranks, [&](const Shared &transport, int rank) {
      for (int64_t piece : {0, 1, 5, 32'768, 600'001}) {
        int64_t whole = piece * ranks;
        // The last op is one that the host does not wait for on a GPU.
        auto make = [&](const at::Tensor &values) {
          return place(rank, values).clone();
        };
        at::Tensor terms = make(makeTerms(rank, whole));
        at::Tensor scattered = make(at::zeros({piece}));
        at::Tensor gathered = make(at::zeros({whole}));
        at::Tensor inPlace = make(makeTerms(rank, whole));
        at::Tensor summed = make(makeTerms(rank, piece));
        at::Tensor copied = make(makeTerms(rank, piece));
        // All are in flight at once; the gather reads what the first one
        // writes.
        Transport::Ticket first =
            transport->start({Collective::REDUCE_SCATTER, proto::F32,
                              bytesOf(terms), bytesOf(scattered), whole, ""});
        transport->start({Collective::ALL_GATHER, proto::F32,
                          bytesOf(scattered), bytesOf(gathered), whole, ""});
        transport->start({Collective::ALL_GATHER, proto::F32, nullptr,
                          bytesOf(inPlace), whole, ""});
        transport->start(sumInPlace(summed));
        transport->wait(
            transport->start({Collective::BROADCAST, proto::F32,
                              bytesOf(copied), bytesOf(copied), piece, ""}),
            kPatience);
        transport->wait(first, kPatience);
        at::Tensor sums = makeSums(ranks, whole);
        EXPECT_TRUE(scattered.cpu().equal(sums.narrow(0, rank * piece, piece)));
        EXPECT_TRUE(gathered.cpu().equal(sums));
        EXPECT_TRUE(summed.cpu().equal(sums.narrow(0, 0, piece)));
        EXPECT_TRUE(copied.cpu().equal(makeTerms(0, piece)));
        int next = (rank + 1) % ranks;
        EXPECT_TRUE(
            inPlace.cpu()
                .narrow(0, next * piece, piece)
                .equal(makeTerms(next, whole).narrow(0, next * piece, piece)));
      }
    });
  }
}

TEST_P(TransportTest, SharesOutEachRowInGranules) {
  struct Sizes {
    int64_t rows, count, granule;
  };
  for (int ranks = 1; ranks <= 4; ++ranks) {
    onRanks(GetParam(), ranks, [&](const Shared &transport, int rank) {
      // Pieces that are empty, uneven, and longer than a transport's rounds.
      for (auto [rows, count, granule] : {Sizes{3, 1, 2},
                                          {5, 7, 3},
                                          {1, 5, 11},
                                          {2, 12, 5},
                                          {3, 13, 70'001}}) {
        int64_t each = (count + ranks - 1) / ranks,
                elements = rows * count * granule;
        auto own = [&](const at::Tensor &whole) {
          return whole.view({rows, count, granule})
              .slice(1, rank * each, (rank + 1) * each);
        };
        at::Tensor terms = place(rank, makeTerms(rank, elements));
        at::Tensor sums = makeSums(ranks, elements);
        at::Tensor piece = place(rank, at::zeros(own(sums).sizes()));
        Transfer scatter{Collective::REDUCE_SCATTER,
                         proto::F32,
                         bytesOf(terms),
                         bytesOf(piece),
                         elements,
                         "",
                         rows,
                         granule};
        transport->wait(transport->start(scatter), kPatience);
        EXPECT_TRUE(piece.cpu().equal(own(sums)));
        EXPECT_EQ(transport->countBytesSent(scatter),
                  terms.nbytes() - piece.nbytes());
        at::Tensor known = at::zeros({elements});
        own(known).copy_(own(sums));
        at::Tensor whole = place(rank, known);
        transport->wait(
            transport->start({Collective::ALL_GATHER, proto::F32, nullptr,
                              bytesOf(whole), elements, "", rows, granule}),
            kPatience);
        EXPECT_TRUE(whole.cpu().equal(sums));
      }
    });
  }
}

TEST_P(TransportTest, MessagesInAGroupCannotDeadlock) {
  for (int ranks : {2, 3})
    onRanks(GetParam(), ranks, [&](const Shared &transport, int rank) {
      int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
      for (int64_t count : {0, 1, 300'001}) {
        at::Tensor large = place(rank, makeTerms(rank, count)),
                   small = place(rank, makeTerms(rank + 9, 3));
        at::Tensor gotLarge = place(rank, at::zeros({count})),
                   gotSmall = place(rank, at::zeros({3}));
        // One after the other, all ranks would wait in their first send.
        transport->wait(
            transport->startMessages({send(large, next), send(small, next),
                                      receive(gotLarge, previous),
                                      receive(gotSmall, previous)},
                                     ""),
            kPatience);
        EXPECT_TRUE(gotLarge.cpu().equal(makeTerms(previous, count)));
        EXPECT_TRUE(gotSmall.cpu().equal(makeTerms(previous + 9, 3)));
      }
    });
}

TEST_P(TransportTest, MessagesConcernOnlyTheirPeers) {
  onRanks(GetParam(), 3, [](const Shared &transport, int rank) {
    at::Tensor values = place(rank, at::ones({2}) * rank);
    if (rank > 0)
      transport->startMessages(
          {rank == 2 ? send(values, 1) : receive(values, 2)}, "");
    finish(*transport, values, kPatience);
    EXPECT_EQ(values[1].item<float>(), 0 + 2 + 2);
    for (int peer : {-1, rank, 3})
      EXPECT_THAT([&] { transport->startMessages({send(values, peer)}, "it"); },
                  failsWith("not another of the 3 ranks"));
  });
}

TEST_P(TransportTest, AMessageThatDoesNotComeIsAnError) {
  std::latch over(2);
  onRanks(GetParam(), 2, [&](const Shared &transport, int rank) {
    at::Tensor values = place(rank, at::zeros({2}));
    auto await = [&] {
      transport->wait(
          transport->startMessages({receive(values, 1)}, "the receive"), 100ms);
      transport->synchronize();
    };
    if (rank == 0)
      EXPECT_THAT(await, failsWith("the receive failed on rank 0"));
    over.arrive_and_wait();
  });
}

TEST_P(TransportTest, CountsBytes) {
  onRanks(GetParam(), 3, [](const Shared &transport, int rank) {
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
  std::latch over(3);
  onRanks(GetParam(), 3, [&](const Shared &transport, int rank) {
    at::Tensor values = place(rank, at::zeros({10}));
    for (int attempt = 0; rank != 1 && attempt < 2; ++attempt) {
      // The last rank is patient, so that the first one's view is known.
      EXPECT_THAT(
          [&] { finish(*transport, values, rank ? 2s : 300ms); },
          failsWith(rank ? "the sum failed on rank 2"
                         : "the sum failed on rank 0: rank 1 did not arrive"));
      EXPECT_TRUE(transport->isBroken());
    }
    over.arrive_and_wait();
  });
}

TEST_P(TransportTest, WaitsForAnExcusedRank) {
  auto body = [](const Shared &transport, int rank) {
    std::this_thread::sleep_for(rank * 600ms);
    at::Tensor values = place(rank, at::ones({1}));
    finish(*transport, values, 200ms);
    EXPECT_EQ(values.item<float>(), 2);
  };
  onRanks(GetParam(), 2, body, [](int) { return true; });
}

TEST_P(TransportTest, AnAbortReachesThePeers) {
  std::latch connected(3);
  onRanks(GetParam(), 3, [&](const Shared &transport, int rank) {
    connected.arrive_and_wait();
    if (rank == 2)
      return transport->abort("rank 2 gave up");
    at::Tensor values = place(rank, at::zeros({10}));
    EXPECT_THAT([&] { finish(*transport, values, kPatience); },
                failsWith("rank 2"));
  });
}

TEST_P(TransportTest, AMismatchRaisesEverywhereAndMovesNothing) {
  onMeshes(GetParam(), 3, [](Mesh &mesh, int rank) {
    at::Tensor values = place(rank, at::ones({rank == 1 ? 5 : 4}));
    EXPECT_THAT([&] { mesh.run(Mesh::kWorld, sumInPlace(values)); },
                failsWith("rank 1, model 1: the sum"));
    mesh.run(Mesh::kWorld, sumInPlace(values.narrow(0, 0, 4)));
    EXPECT_EQ(values[3].item<float>(), 3);
  });
}

TEST_P(TransportTest, AMeshCountsTheMessagesThatItSends) {
  onMeshes(GetParam(), 2, [](Mesh &mesh, int rank) {
    at::Tensor values = place(rank, makeTerms(rank, 5));
    Message message = rank == 0 ? send(values, 1) : receive(values, 0);
    mesh.wait(0, mesh.startMessages(0, {message}, "the message"));
    EXPECT_TRUE(values.cpu().equal(makeTerms(0, 5)));
    EXPECT_EQ(mesh.getBytesSent(), rank == 0 ? 20 : 0);
    mesh.setAxes({nullptr});
    EXPECT_THAT([&] { mesh.startMessages(0, {message}, "the message"); },
                failsWith("no part in mesh axis 0"));
  });
}

INSTANTIATE_TEST_SUITE_P(, TransportTest, testing::ValuesIn(listTransports()),
                         DeviceTest::getName);

TEST(Mesh, OnlyPeersAgreeOnTheFunctionsOfAStage) {
  std::vector<Shared> peers(3);
  onRanks("shm", 2, [&](const Shared &pair, int rank) { peers[rank] = pair; });
  onMeshes("shm", 3, [&](Mesh &mesh, int rank) {
    mesh.setPeers(peers[rank]);
    mesh.agreeWithPeers(rank < 2 ? "forward0" : "forward1", rank / 2);
    if (rank < 2)
      EXPECT_THAT([&] { mesh.agreeWithPeers("backward0", rank); },
                  failsWith("rank 1, model 1: backward0"));
    mesh.agree("the step", 7);
  });
}

TEST(SharedLink, GathersMoreThanTheCachesHold) {
  // Odd, so that the second rank's piece is not aligned.
  constexpr int64_t kPiece = 9'000'001;
  onRanks("shm", 2, [&](const Shared &transport, int rank) {
    at::Tensor expected = makeTerms(0, 2 * kPiece),
               whole = at::zeros({2 * kPiece});
    at::Tensor piece = expected.narrow(0, rank * kPiece, kPiece);
    transport->wait(
        transport->start({Collective::ALL_GATHER, proto::F32, bytesOf(piece),
                          bytesOf(whole), 2 * kPiece, ""}),
        kPatience);
    EXPECT_TRUE(whole.equal(expected));
  });
}

TEST(Sum, AddsSixteenBitFloatsInThirtyTwoBits) {
  // In bfloat16, 256 + 1 rounds back to 256; 256 + 1 + 1 is 258.
  at::Tensor one = at::ones({1}, at::kBFloat16), big = one * 256;
  std::vector<const std::byte *> terms{bytesOf(big), bytesOf(one),
                                       bytesOf(one)};
  addTerms({proto::BF16}, terms, bytesOf(big), 2);
  EXPECT_EQ(big.item<float>(), 258);
}

TEST(SharedSegment, OpensOnlyTheSegmentThatItsAddressNames) {
  auto segment = SharedSegment::create(4096);
  auto opened = SharedSegment::open(segment->getAddress(), 4096);
  segment->getData()[4095] = std::byte{7};
  EXPECT_EQ(opened->getData()[4095], std::byte{7});
  EXPECT_THAT([&] { SharedSegment::open(segment->getAddress() + "0", 4096); },
              failsWith("different hosts"));
}
