// What only the CUDA back end and NCCL do, and that the doubles would notice if
// they did it wrong.

#include "test/gpu/doubles/Controls.h"
#include "test/runtime/Devices.h"
#include "test/runtime/Gpus.h"

#include "runtime/cuda/CudaBackend.h"

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <latch>

using namespace dsx;
using namespace std::chrono_literals;
using proto::Collective;
using testing::HasSubstr;

namespace {

constexpr Seconds kPatience(30);
using Shared = std::shared_ptr<Transport>;

class CudaTest : public testing::Test {
  void TearDown() override { EXPECT_STREQ(dsxTakeGpuFault(), ""); }
};

at::Tensor fill(int rank, int64_t count, float value) {
  return at::full({count}, value).to(getDevice("cuda", rank));
}

std::byte *bytesOf(const at::Tensor &tensor) {
  return static_cast<std::byte *>(tensor.data_ptr());
}

Transfer sumInPlace(const at::Tensor &values) {
  return {Collective::ALL_REDUCE, proto::F32,     bytesOf(values),
          bytesOf(values),        values.numel(), "the sum"};
}

/// A kernel, a collective of what it wrote, and a copy of the result.
ProgramBuilder buildRelay() {
  ProgramBuilder builder;
  builder.addKernels(/*forGpu=*/true);
  builder.program.mutable_interface()->add_mesh()->set_ranks(1);
  int values = builder.bind({3}, proto::I64);
  int gathered = builder.bind({3}, proto::I64);
  builder.launchCount(values, gathered, 3);
  builder.wait(builder.start(Collective::ALL_GATHER, {values}, gathered));
  builder.add({gathered}, {builder.scratch({3})}).mutable_copy();
  return builder;
}

/// Calls `body` with a function that runs the relay on one rank.
void withRelay(
    const std::function<void(const std::function<at::Tensor()> &)> &body) {
  auto hosts = [&](const Shared &host, int) {
    std::shared_ptr<Lane> lane = openLane(0);
    Mesh mesh(host, 1, kPatience);
    mesh.setAxes({std::make_shared<NcclTransport>(
        lane, host->getGroup(), c10::make_intrusive<c10d::HashStore>(),
        kPatience)});
    Executable executable(buildRelay().program,
                          [&](const proto::Program &program) {
                            return makeCudaBackend(program, lane->gpu);
                          });
    body([&] {
      c10::Device device = lane->gpu->device;
      at::Tensor both = at::zeros({2, 3}, at::device(device).dtype(at::kLong));
      executable.run(
          "f", {{1},
                {bindTensor(both[0], device), bindTensor(both[1], device)},
                {},
                0,
                &mesh});
      return both[1];
    });
  };
  onRanks("shm", 1, hosts);
}

} // namespace

TEST_F(CudaTest, FollowsTheCurrentStreamAndNeverWaitsForIt) {
  withRelay([](const auto &relay) {
    int64_t before = dsxCountSynchronizations();
    std::vector<at::Tensor> results;
    for (int stream : {0, 1, 0, 2}) {
      dsxUseStream(0, stream);
      results.push_back(relay().sum());
    }
    EXPECT_EQ(dsxCountSynchronizations(), before);
    EXPECT_EQ(results.back().item<int64_t>(), 6);
  });
}

TEST_F(CudaTest, EachMissingEventWaitIsARace) {
  for (int missing = 0; missing < 2; ++missing) {
    int64_t before = dsxCountEventWaits();
    dsxDropEventWait(before + missing);
    withRelay([](const auto &relay) { relay(); });
    EXPECT_EQ(dsxCountEventWaits() - before, 2);
    EXPECT_THAT(dsxTakeGpuFault(), HasSubstr("race between"));
  }
}

TEST_F(CudaTest, AKernelThatLeavesItsMemoryIsAFault) {
  ProgramBuilder builder;
  builder.addKernels(/*forGpu=*/true);
  int values = builder.bind({4096}, proto::I64);
  builder.launchCount(values, values, 4097);
  runOn(getDevice("cuda"), builder, {at::zeros({4096}, at::kLong)},
        {{0}, {}, {}});
  EXPECT_THAT(dsxTakeGpuFault(), HasSubstr("not allocated"));
}

TEST_F(CudaTest, CompilesForTheNewestChipThatTheGpuRuns) {
  for (auto [capability, chip] :
       {std::pair{87, "sm_86"}, {103, "sm_100"}, {121, "sm_120"}}) {
    dsxSetComputeCapability(capability);
    EXPECT_EQ(openGpu(0)->getChip(), chip);
  }
  dsxSetComputeCapability(75);
  EXPECT_THAT([] { openGpu(0); }, failsWith("compute capability 7.5"));
  dsxSetComputeCapability(90);
}

TEST_F(CudaTest, SaysWhatIsMissing) {
  EXPECT_THAT([] { openGpu(99); }, failsWith("cannot open gpu:99"));
  EXPECT_THAT([] { Driver("libabsent.so"); },
              failsWith("install NVIDIA's driver"));
  EXPECT_THAT([] { Nccl("libc.so.6"); }, failsWith("too old"));
  EXPECT_THAT([] { makeCudaBackend({}, openGpu(0)); },
              failsWith("is for the CPU"));
}

TEST_F(CudaTest, ASendLastsUntilItIsReceived) {
  onRanks("nccl", 2, [](const Shared &transport, int rank) {
    at::Tensor own = fill(rank, 1, 0);
    EXPECT_THAT(
        [&] {
          transport->wait(
              transport->startMessages(
                  {{Message::Kind::Send, 1 - rank, bytesOf(own), 4}},
                  "the send"),
              200ms);
          transport->synchronize();
        },
        failsWith("did not end within 0.2 s"));
  });
}

TEST_F(CudaTest, ANetworkErrorFreesTheStreamsAndRaisesOnAllRanks) {
  onRanks("nccl", 2, [](const Shared &transport, int rank) {
    at::Tensor values = fill(rank, 4, 1);
    if (rank == 1)
      dsxBreakNetwork(rank);
    EXPECT_THAT(
        [&] {
          transport->wait(transport->start(sumInPlace(values)), kPatience);
          // The host waits for the stream, as in `loss.item()`.
          values.cpu();
          transport->reportLateFailure();
        },
        failsWith(
            concat("the sum failed on rank ", rank, ": NCCL: remote process")));
  });
}

TEST_F(CudaTest, TheCommunicatorsOfAGpuAbortTogether) {
  std::array stores{c10::make_intrusive<c10d::HashStore>(),
                    c10::make_intrusive<c10d::HashStore>()};
  std::latch over(2);
  onRanks("shm", 2, [&](const Shared &host, int rank) {
    std::shared_ptr<Lane> lane = openLane(rank);
    NcclTransport first(lane, host->getGroup(), stores[0], kPatience);
    NcclTransport second(lane, host->getGroup(), stores[1], kPatience);
    if (rank == 0) {
      at::Tensor values = fill(rank, 4, 1);
      first.start(sumInPlace(values));
      Transport::Ticket behind = second.start(sumInPlace(values));
      second.abort("enough");
      EXPECT_TRUE(first.isBroken());
      EXPECT_THAT([&] { second.wait(behind, kPatience); }, failsWith("enough"));
    }
    over.arrive_and_wait();
  });
}

TEST_F(CudaTest, TheLanesOfAGpuAbortTogether) {
  std::array stores{c10::make_intrusive<c10d::HashStore>(),
                    c10::make_intrusive<c10d::HashStore>()};
  std::latch over(2);
  onRanks("shm", 2, [&](const Shared &host, int rank) {
    std::shared_ptr<Lane> lane = openLane(rank);
    NcclTransport sums(lane, host->getGroup(), stores[0], kPatience);
    NcclTransport messages(
        std::make_shared<Lane>(lane->gpu, DSX_GPU_DOUBLES, lane.get()),
        host->getGroup(), stores[1], kPatience);
    if (rank == 0) {
      at::Tensor room = fill(rank, 1, 0);
      messages.startMessages({{Message::Kind::Receive, 1, bytesOf(room), 4}},
                             "the receive");
      sums.abort("enough");
      EXPECT_THAT([&] { messages.reportLateFailure(); }, failsWith("enough"));
      messages.abort("again");
    }
    over.arrive_and_wait();
  });
}

TEST_F(CudaTest, AStoreThatStopsDoesNotStopTheClock) {
  struct StoppingStore : c10d::HashStore {
    bool check(const std::vector<std::string> &keys) override {
      stopped.wait(true);
      return HashStore::check(keys);
    }
    std::atomic<bool> stopped = false;
  };
  auto store = c10::make_intrusive<StoppingStore>();
  store->stopped = true;
  EXPECT_THAT(
      [&] { NcclTransport(openLane(1), {1, {0, 1}, nullptr}, store, 100ms); },
      failsWith("did not end within 0.1 s"));
  store->stopped = false;
  store->stopped.notify_all();
}

TEST_F(CudaTest, ConnectingFailsCleanly) {
  auto store = c10::make_intrusive<c10d::HashStore>();
  onRanks("shm", 2, [&](const Shared &host, int) {
    EXPECT_THAT(
        [&] { NcclTransport(openLane(0), host->getGroup(), store, kPatience); },
        failsWith("invalid usage"));
  });
  for (int alone : {0, 1})
    EXPECT_THAT(
        [&] {
          NcclTransport(openLane(alone), {alone, {0, 1}, nullptr},
                        c10::make_intrusive<c10d::HashStore>(), 100ms);
        },
        failsWith("did not end within 0.1 s"));
}

TEST_F(CudaTest, NcclGetsOnlyWhatItTakes) {
  std::vector<float> onHost(4);
  at::Tensor there = fill(0, 4, 1);
  std::array<Transfer, 3> wrong{sumInPlace(there), sumInPlace(there),
                                sumInPlace(there)};
  wrong[0].output = reinterpret_cast<std::byte *>(onHost.data());
  wrong[1].output += 4, wrong[1].elements -= 1;
  wrong[2].type = proto::I16;
  for (const Transfer &transfer : wrong)
    onRanks("nccl", 1, [&](const Shared &transport, int) {
      EXPECT_THAT([&] { transport->start(transfer); },
                  failsWith(transfer.type == proto::I16
                                ? "cannot add elements of I16"
                                : "invalid argument"));
    });
}
