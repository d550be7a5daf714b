// Tests sizes that no symbol gives: those measured while a function runs, and a
// rank's place in the mesh.

#include "runtime/cpu/CpuBackend.h"
#include "test/runtime/Devices.h"

#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>

using namespace dsx;
using testing::ElementsAre;

namespace {

int addSize(ProgramBuilder &builder, proto::Size::Kind kind, int lhs,
            int rhs = 0) {
  int index = builder.constant(lhs);
  builder.program.mutable_sizes(index)->set_kind(kind);
  builder.program.mutable_sizes(index)->set_rhs(rhs);
  return index;
}

/// "f" lists experts in a temporary and copies them to an activation buffer.
/// "later" sorts that activation buffer, and yields the rows of each of two
/// experts.
proto::Program buildMeasuring() {
  ProgramBuilder builder;
  builder.program.set_measured(1);
  int rows = addSize(builder, proto::Size::MEASURED, 0);
  int bytes = addSize(builder, proto::Size::MUL, rows, builder.constant(8));
  proto::Function &function = builder.getFunction();
  auto viewRows = [&](int buffer) {
    int view = builder.view(buffer, {0}, {}, 0, proto::I64);
    function.mutable_views(view)->set_sizes(0, rows);
    return view;
  };
  int given = builder.bind({1, 2}, proto::I64);
  int totals = builder.view(0, {2}, {}, 0, proto::I64);
  builder.bind({0}, proto::U8);
  proto::Binding &binding = *function.mutable_bindings(1);
  binding.set_role(proto::Binding::ACTIVATIONS);
  binding.set_measured(true);
  binding.set_sizes(0, bytes);
  function.add_buffers()->set_bytes(bytes);
  int activationBuffer = viewRows(1), temporary = viewRows(2);

  builder.add({activationBuffer}, {temporary, totals})
      .mutable_experts()
      ->set_kind(proto::Experts::ROUTE);
  proto::Function later = function;
  later.set_name("later");
  later.mutable_bindings(1)->set_written(false);

  function.clear_instructions();
  proto::Instruction &measure = builder.add({given}, {temporary});
  measure.mutable_experts()->set_kind(proto::Experts::MEASURE);
  measure.set_measures(0);
  builder.add({temporary}, {activationBuffer}).mutable_copy();
  *builder.program.add_functions() = later;
  return builder.program;
}

class MeasurementsTest : public testing::Test {
protected:
  Outcome measure(const Shape &numbers) {
    at::Tensor given = at::tensor(numbers);
    Call call;
    call.bindings = {bindTensor(given, at::kCPU), std::nullopt};
    return executable.run("f", call);
  }

  at::Tensor runLater(const Outcome &before) {
    at::Tensor totals = at::full({2}, -1);
    Call call;
    call.measured = before.measured;
    call.bindings = {bindTensor(totals, at::kCPU), std::nullopt};
    for (const auto &[index, activationBuffer] : before.activationBuffers)
      call.bindings[index] = {activationBuffer.memory.get(), proto::U8,
                              activationBuffer.bytes};
    executable.run("later", call);
    return totals;
  }

  Executable executable{buildMeasuring(), makeCpuBackend};
};

} // namespace

TEST_F(MeasurementsTest, EachCallGetsAActivationBufferOfItsOwnSize) {
  Outcome small = measure({1, 2}), large = measure({5000, 1});
  EXPECT_THAT(small.measured, ElementsAre(3));
  EXPECT_THAT(large.measured, ElementsAre(5001));
  const Outcome::ActivationBuffer &activationBuffer =
      small.activationBuffers.at(1);
  ASSERT_EQ(activationBuffer.bytes, 24);
  EXPECT_THAT(
      std::span(reinterpret_cast<int64_t *>(activationBuffer.memory.get()), 3),
      ElementsAre(0, 1, 1));
  EXPECT_EQ(large.activationBuffers.at(1).bytes, 5001 * 8);
}

TEST_F(MeasurementsTest, ALaterFunctionGetsTheSizeAndTheActivationBuffer) {
  std::vector<Shape> calls{{1, 2}, {0, 0}, {5000, 1}};
  std::vector<Outcome> outcomes;
  outcomes.reserve(calls.size());
  for (const Shape &numbers : calls)
    outcomes.push_back(measure(numbers));
  for (size_t index = 0; index < calls.size(); ++index)
    EXPECT_TRUE(runLater(outcomes[index]).equal(at::tensor(calls[index])))
        << index;
}

TEST_F(MeasurementsTest, RefusesAActivationBufferThatIsSmallOrAbsent) {
  Outcome outcome = measure({1, 2});
  outcome.measured = {4};
  EXPECT_THAT([&] { runLater(outcome); },
              failsWith("activations must be 32 bytes but are 24"));
  outcome.activationBuffers.clear();
  EXPECT_THAT([&] { runLater(outcome); }, failsWith("needed but absent"));
}

TEST(Places, FollowTheRankWithTheLastAxisFastest) {
  ProgramBuilder builder;
  proto::Interface &interface = *builder.program.mutable_interface();
  for (auto [name, ranks] : {std::pair{"sp", 2}, {"tp", 3}, {"sp.tp", 6}}) {
    proto::MeshAxis &axis = *interface.add_mesh();
    axis.set_name(name);
    axis.set_ranks(ranks);
  }
  // An entry for several axes together adds no ranks.
  interface.mutable_mesh(2)->add_parts(0);
  interface.mutable_mesh(2)->add_parts(1);
  builder.bind({0, 0});
  for (int axis : {0, 1})
    builder.getFunction().mutable_bindings(0)->set_sizes(
        axis, addSize(builder, proto::Size::PLACE, axis));

  Executable executable(builder.program, makeCpuBackend);
  auto getShape = [&] {
    return executable.getPlan("f", {})->bindings[0].sizes;
  };
  EXPECT_THAT(getShape(), ElementsAre(0, 0));
  for (int rank = 1; rank < 6; ++rank) {
    executable.setRank(rank);
    EXPECT_THAT(getShape(), ElementsAre(rank / 3, rank % 3));
  }
  EXPECT_THAT([&] { executable.setRank(-1); }, failsWith("no rank -1"));
}
