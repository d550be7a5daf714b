// Runs all-to-all and send-next on each transport.

#include "test/runtime/Devices.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

using namespace dsx;

namespace {

constexpr int kRanks = 3;

class ExchangeTest : public DeviceTest {
protected:
  static at::Tensor exchange(Mesh &mesh, int rank, proto::Collective::Kind kind,
                             std::vector<at::Tensor> tensors,
                             const Shape &shape) {
    ProgramBuilder builder;
    std::vector<int> inputs;
    inputs.reserve(tensors.size());
    for (const at::Tensor &tensor : tensors)
      inputs.push_back(builder.bind(tensor.sizes().vec(),
                                    bindTensor(tensor, at::kCPU).type));
    int start = builder.start(kind, inputs, builder.bind(shape));
    builder.wait(start);
    builder.program.mutable_interface()->mutable_mesh(0)->set_ranks(kRanks);
    builder.getFunction()
        .mutable_instructions(start)
        ->mutable_collective()
        ->set_check(proto::Collective::LABEL);
    tensors.push_back(at::full(shape, NAN));
    runOn(getDevice(GetParam(), rank), builder, tensors,
          {{}, {}, {}, 0, &mesh});
    return tensors.back();
  }
};

/// No two elements are equal, on any ranks.
at::Tensor makeRows(int rank, int64_t rows) {
  return at::arange(rows * 2, at::kFloat).view({rows, 2}) + (rank + 1) * 100;
}

} // namespace

TEST_P(ExchangeTest, TradesEqualParts) {
  onMeshes(GetParam(), kRanks, [](Mesh &mesh, int rank) {
    at::Tensor output = exchange(mesh, rank, proto::Collective::ALL_TO_ALL,
                                 {makeRows(rank, 6)}, {6, 2});
    for (int peer = 0; peer < kRanks; ++peer)
      EXPECT_TRUE(output.chunk(kRanks)[peer].equal(
          makeRows(peer, 6).chunk(kRanks)[rank]))
          << rank << " from " << peer;
  });
}

TEST_P(ExchangeTest, TradesCountedRowsAndClearsTheRest) {
  constexpr int64_t kRows = 13;
  // By trial, sender, receiver and expert.
  at::Tensor trials = at::randint(3, {20, kRanks, kRanks, 2},
                                  at::detail::createCPUGenerator(7), at::kLong);
  // Nothing moves, then rank 1 sends nothing, then it receives nothing.
  trials[0].zero_();
  trials[1].select(0, 1).zero_();
  trials[2].select(1, 1).zero_();
  onMeshes(GetParam(), kRanks, [&](Mesh &mesh, int rank) {
    for (const at::Tensor &counts : trials.unbind()) {
      at::Tensor received = counts.select(1, rank).clone().contiguous();
      std::vector<at::Tensor> parts;
      parts.reserve(kRanks + 1);
      for (int peer = 0; peer < kRanks; ++peer)
        parts.push_back(
            makeRows(peer, kRows)
                .narrow(0, counts[peer].slice(0, 0, rank).sum().item<int64_t>(),
                        received[peer].sum().item<int64_t>()));
      parts.push_back(at::zeros({rank, 2}));
      at::Tensor expected = at::cat(parts);
      EXPECT_TRUE(
          exchange(mesh, rank, proto::Collective::ALL_TO_ALL,
                   {makeRows(rank, kRows), counts[rank].clone(), received},
                   expected.sizes().vec())
              .equal(expected))
          << "rank " << rank << " with\n"
          << counts;
    }
  });
}

TEST_P(ExchangeTest, RefusesCountsThatDoNotFit) {
  auto expectError = [](const Shape &sent, const Shape &received,
                        const std::string &text) {
    std::vector<std::string> errors(kRanks);
    onMeshes(GetParam(), kRanks, [&](Mesh &mesh, int rank) {
      try {
        exchange(mesh, rank, proto::Collective::ALL_TO_ALL,
                 {makeRows(rank, 3), at::tensor(sent).view({-1, 1}),
                  at::tensor(received).view({-1, 1})},
                 {4, 2});
        ADD_FAILURE() << "rank " << rank << " does not raise: " << text;
      } catch (const Error &error) {
        errors[rank] = error.what();
      }
    });
    // Some ranks may hear of the first one's end before they look at theirs.
    EXPECT_THAT(errors, testing::Contains(testing::HasSubstr(text)));
  };
  expectError({1, 1, 2}, {1, 1, 1}, "counts 32 bytes in a tensor of 24");
  expectError({1, 1, 1}, {1, 1, 3}, "counts 40 bytes in a tensor of 32");
  expectError({1, 1, 1}, {0, 0, 0}, "keeps 8 bytes, but has room for 0");
  expectError({1, 1, -1}, {1, 1, 1}, "negative: -1");
  expectError({1, 1}, {1, 1}, "counts for 3 ranks");
}

TEST_P(ExchangeTest, SendsAnySizeToTheNextRank) {
  onMeshes(GetParam(), kRanks, [](Mesh &mesh, int rank) {
    int previous = (rank + kRanks - 1) % kRanks;
    EXPECT_TRUE(exchange(mesh, rank, proto::Collective::SEND_NEXT,
                         {makeRows(rank, rank)}, {previous, 2})
                    .equal(makeRows(previous, previous)))
        << rank;
  });
}

INSTANTIATE_TEST_SUITE_P(, ExchangeTest, testing::ValuesIn(listTransports()),
                         DeviceTest::getName);
