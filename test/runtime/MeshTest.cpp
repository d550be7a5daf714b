// Tests the handshake: what ranks get when they agree, and when they do not.

#include "runtime/program/Error.h"
#include "test/runtime/Devices.h"

#include <gmock/gmock.h>

namespace dsx {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// Grants the first rank that has a proposal.
Mediator grantFirst(int rank, std::vector<int64_t> &polled) {
  return [rank, &polled](const std::vector<Handshake> &all, const Poll &poll) {
    polled = poll(int64_t{10} * rank);
    auto first =
        std::ranges::find(all, Handshake::Kind::Proposal, &Handshake::kind);
    return first - all.begin() == rank ? Ruling::Granted : Ruling::Waits;
  };
}

TEST(MeshTest, RanksThatProposeAlikeLearnEachOthersTerms) {
  onMeshes("shm", 3, [](Mesh &mesh, int rank) {
    auto terms = mesh.propose("reads", 7, {1, rank, 0, 0})
                     .value_or(std::vector<Handshake::Terms>());
    ASSERT_EQ(terms.size(), 3);
    EXPECT_THAT(terms[2], ElementsAre(1, 2, 0, 0));
  });
}

TEST(MeshTest, RanksInAnyHandshakeWaitWhileAProposalIsGranted) {
  onMeshes("shm", 3, [](Mesh &mesh, int rank) {
    std::vector<int64_t> polled;
    mesh.setMediator(grantFirst(rank, polled));
    if (rank > 0)
      EXPECT_FALSE(mesh.propose("reads", rank, {}));
    mesh.agree("steps", 0);
    EXPECT_THAT(polled, ElementsAre(0, 10, 20));
  });
}

TEST(MeshTest, AFailureOrARefusalThrowsOnAllAndLeavesTheMeshUsable) {
  onMeshes("shm", 2, [](Mesh &mesh, int rank) {
    std::vector<int64_t> polled;
    mesh.setMediator(grantFirst(rank, polled));
    auto failOrPropose = [&] {
      if (rank == 0)
        mesh.reportFailure("raised KeyError");
      else
        mesh.propose("reads", 0, {});
    };
    EXPECT_THAT(failOrPropose,
                ThrowsMessage<Error>(HasSubstr("raised KeyError")));
    mesh.setMediator([](auto &&...) { return Ruling::Refused; });
    EXPECT_THAT([&] { mesh.propose("reads", rank, {}); },
                ThrowsMessage<Error>(HasSubstr("out of step")));
    mesh.agree("steps", 0);
    EXPECT_TRUE(polled.empty());
  });
}

} // namespace
} // namespace dsx
