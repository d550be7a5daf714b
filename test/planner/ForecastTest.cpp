// Forecasts of programs that are small enough to work out by hand.

#include "planner/Forecast.h"

#include "runtime/program/ModuleUsage.h"

#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>

#include <random>

using namespace dsx;
using proto::Collective;

namespace {

proto::Program parse(const std::string &text) {
  proto::Program program;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &program));
  return program;
}

/// Sizes 0 to 3 are 0, 1, 10 and 400, and view 0 to 2 are matrices of 10 x 10.
const char *const kSizes = R"(
  sizes { lhs: 0 } sizes { lhs: 1 } sizes { lhs: 10 } sizes { lhs: 400 })";
const char *const kMatrices = R"(
  bindings { role: ACTIVATIONS type: U8 sizes: 3 }
  buffers { bytes: 3 } buffers { bytes: 3 } buffers { binding: 0 }
  views { buffer: 0 sizes: [2, 2] strides: [2, 1] }
  views { buffer: 1 sizes: [2, 2] strides: [2, 1] }
  views { buffer: 2 sizes: [2, 2] strides: [2, 1] })";
/// 2000 FLOPs.
const char *const kMatmul = R"(
  instructions { inputs: [0, 0] outputs: 2 matmul {} module: "layer"
    arithmetic { scale: 2 factors: [2, 2, 2] sides: [2, 2, 2] } })";

std::string makeFunction(const std::string &name, const std::string &body) {
  return "functions { name: '" + name + "' " + kMatrices + body + "}";
}

/// A matmul takes 2 s, and gathering a matrix over two ranks 1 s.
Cluster makeCluster(double overlap) {
  Cluster cluster;
  cluster.ranks = cluster.hostRanks = 2;
  cluster.peak.fill(1000);
  cluster.memoryBandwidth = 1e12;
  cluster.hostLink = {200, 0, overlap};
  return cluster;
}

/// The backward gathers while it multiplies, if it is reducing.
proto::Program makeDataParallel(bool defers) {
  std::string backward = std::string("conditions { kind: REDUCING }") +
                         "instructions { when: 0 outputs: 1 collective {} }" +
                         kMatmul + "instructions { when: 0 wait {} }";
  proto::Program program = parse(
      std::string("interface { mesh { name: 'dp' ranks: 2 } }") + kSizes +
      makeFunction("forward", kMatmul) + makeFunction("backward", backward));
  program.mutable_interface()->set_keeps_deferred(defers);
  return program;
}

Forecast forecast(const proto::Program &program, const Cluster &cluster,
                  int microBatches) {
  return forecastStep(program, {}, cluster, microBatches,
                      ScheduleKind::OneFOneB);
}

} // namespace

TEST(OpCost, CountsMatmulsAndTheBytesThatViewsTouch) {
  proto::Program program =
      parse(kSizes + makeFunction("forward", std::string(kMatmul) + R"(
        views { sizes: [2, 2] strides: [0, 1] }
        instructions { inputs: 3 outputs: 1 copy {} })"));
  SizedProgram sized(program, {});
  const proto::Function &function = program.functions(0);
  OpCost matmul = sized.countOpCost(function, function.instructions(0));
  EXPECT_EQ(matmul.flops, 2000);
  EXPECT_EQ(matmul.bytes, 1200);
  EXPECT_DOUBLE_EQ(matmul.thinness, 0.3);
  // A broadcast row is read once.
  EXPECT_EQ(sized.countOpCost(function, function.instructions(1)).bytes, 440);
}

TEST(Usage, ChargesModulesWithTheirWeightsMatmulsAndActivationBuffers) {
  proto::Program program = makeDataParallel(false);
  proto::Bucket &bucket = *program.mutable_interface()->add_buckets();
  bucket.set_elements(100);
  bucket.set_axis(0);
  bucket.set_trained(true);
  bucket.add_members()->set_name("layer.weight");
  bucket.mutable_members(0)->set_elements(100);
  std::vector<ModuleUsage> usage = countModuleUsage({program, {}});
  ASSERT_EQ(usage.size(), 1);
  EXPECT_EQ(usage[0].path, "layer");
  EXPECT_EQ(usage[0].parameters, 100);
  EXPECT_EQ(usage[0].flops, 4000);
  // Half each of the weights, the gradients and two moments.
  EXPECT_EQ(usage[0].state, 800);
  EXPECT_EQ(usage[0].saved, 800);
}

TEST(Cluster, AnOpTakesTheLongerOfArithmeticAndTraffic) {
  Cluster cluster;
  cluster.peak.fill(100);
  cluster.efficiency.attention = 0.5;
  cluster.memoryBandwidth = 10;
  cluster.opOverhead = 1;
  cluster.halfSide = 8;
  EXPECT_DOUBLE_EQ(cluster.time({OpCost::Kind::Matmul, 200, 10}), 3);
  EXPECT_DOUBLE_EQ(cluster.time({OpCost::Kind::Matmul, 200, 50}), 6);
  EXPECT_DOUBLE_EQ(cluster.time({OpCost::Kind::Attention, 200, 10}), 5);
  OpCost thin{OpCost::Kind::Matmul, 200, 10, OpCost::Operands::Fp32, 1.0 / 8};
  EXPECT_DOUBLE_EQ(cluster.time(thin), 5);
  cluster.cacheBandwidth = 100;
  cluster.cacheBytes = 60;
  EXPECT_DOUBLE_EQ(cluster.time({.bytes = 50}), 1.5);
}

TEST(Forecast, HidesAsMuchOfACollectiveAsTheLinkAllows) {
  proto::Program program = makeDataParallel(false);
  EXPECT_DOUBLE_EQ(forecast(program, makeCluster(1), 1).seconds, 4);
  EXPECT_DOUBLE_EQ(forecast(program, makeCluster(0.25), 1).seconds, 4.75);
  EXPECT_DOUBLE_EQ(forecast(program, makeCluster(0), 1).seconds, 5);
  Cluster slow = makeCluster(1);
  slow.hostLink.bandwidth = 40;
  Forecast late = forecast(program, slow, 1);
  EXPECT_DOUBLE_EQ(late.seconds, 7);
  EXPECT_DOUBLE_EQ(late.places[0].spent.waiting, 3);
}

TEST(Forecast, ReducesOnceWhereGradientsAreDeferred) {
  for (auto [defers, reductions] : {std::pair{false, 3}, {true, 1}}) {
    proto::Program program = makeDataParallel(defers);
    Forecast found = forecast(program, makeCluster(0), 3);
    EXPECT_DOUBLE_EQ(found.seconds, 12 + reductions);
    EXPECT_DOUBLE_EQ(found.places[0].spent.traffic["dp"], 200 * reductions);
  }
}

TEST(Forecast, APipelineIdlesWhileItFillsAndHoldsActivationBuffersInFlight) {
  std::string text = kSizes;
  text +=
      "interface { mesh { name: 'pp' ranks: 2 } schedules {} schedules {} }";
  for (const char *name : {"forward0", "forward1", "backward0", "backward1"})
    text += makeFunction(name, kMatmul);
  proto::Program program = parse(text);
  Forecast found = forecast(program, makeCluster(1), 4);
  EXPECT_DOUBLE_EQ(found.seconds, (4 + 1) * 4);
  for (auto [rank, activationBuffers] : {std::pair{0, 2}, {1, 1}}) {
    const Forecast::Place &place = found.places[rank];
    EXPECT_DOUBLE_EQ(place.spent.idle, 4);
    EXPECT_EQ(std::ranges::max(place.calls, {}, &Forecast::Call::saved).saved,
              400 * activationBuffers);
  }
}

TEST(Cluster, FindsTheRanksOfAnAxisThatShareAHost) {
  proto::Program program = parse(R"(interface {
    mesh { name: "pp" ranks: 2 } mesh { name: "dp" ranks: 4 }
    mesh { name: "sp" ranks: 2 } mesh { name: "tp" ranks: 2 }
    mesh { name: "dp.sp" ranks: 8 parts: [1, 2] }
    mesh { name: "dp.sp%4" ranks: 4 parts: [1, 2] host_ranks: 4 }
    mesh { name: "dp.sp/4" ranks: 2 parts: [1, 2] host_ranks: 4 across_hosts: true }
    mesh { name: "pp[0, 1]" ranks: 2 among: [0, 1] } })");
  Cluster cluster;
  cluster.ranks = 32;
  cluster.hostRanks = 8;
  std::vector<int64_t> inHost;
  inHost.reserve(8);
  for (int axis = 0; axis < 8; ++axis)
    inHost.push_back(cluster.findCommGroup(program.interface(), axis).inHost);
  EXPECT_THAT(inHost, testing::ElementsAre(1, 2, 2, 2, 4, 4, 1, 1));
}

TEST(Cluster, ARingUsesTheNetworkCardOfEachOfItsRanks) {
  Cluster cluster;
  cluster.hostLink.bandwidth = 1000;
  cluster.network.bandwidth = 10;
  EXPECT_DOUBLE_EQ(cluster.time(Collective::ALL_GATHER, {4, 4}, 400).seconds,
                   0.3);
  EXPECT_DOUBLE_EQ(cluster.time(Collective::ALL_GATHER, {4, 2}, 400).seconds,
                   15);
  EXPECT_DOUBLE_EQ(cluster.time(Collective::ALL_REDUCE, {4, 1}, 400).seconds,
                   60);
  EXPECT_DOUBLE_EQ(cluster.time(Collective::ALL_TO_ALL, {4, 2}, 400).seconds,
                   20);
}

TEST(Cluster, MoreBytesAndSlowerLinksNeverTakeLess) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): the test must repeat.
  std::mt19937 random(1);
  auto draw = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int trial = 0; trial < 1000; ++trial) {
    Cluster fast;
    for (Cluster::Connection *link : {&fast.hostLink, &fast.network})
      *link = {1e3 * draw(100), 1e-3 * draw(100), 0.01 * draw(100)};
    Cluster slow = fast;
    slow.network.bandwidth /= draw(4);
    slow.hostLink.latency *= draw(4);
    int64_t inHost = draw(8);
    CommGroup group{inHost * draw(8), inHost};
    auto kind = static_cast<Collective::Kind>(draw(6) - 1);
    double bytes = draw(1 << 20);
    CommCost comm = fast.time(kind, group, bytes);
    EXPECT_LE(comm.taken, comm.seconds);
    EXPECT_LE(comm.seconds, fast.time(kind, group, 2 * bytes).seconds);
    EXPECT_LE(comm.seconds, slow.time(kind, group, bytes).seconds);
  }
}
