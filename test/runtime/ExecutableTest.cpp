// Runs each kind of instruction but attention on each back end, and compares
// with libtorch.

#include "runtime/cpu/Arena.h"
#include "runtime/cpu/CpuBackend.h"
#include "runtime/cpu/HostActions.h"
#include "test/runtime/Devices.h"

#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

using namespace dsx;

namespace {

at::Tensor makeIndices(const Shape &values) { return at::tensor(values); }

class ExecutableTest : public DeviceTest {};
class RanksTest : public DeviceTest {};

} // namespace

TEST_P(ExecutableTest, MultipliesStridedViews) {
  for (proto::ElementType type : {proto::F32, proto::BF16}) {
    ProgramBuilder builder;
    int lhs = builder.bind({3, 4}, type);
    int rhs = builder.bind({4, 5}, type);
    builder.bind({5}, type);
    builder.bind({5, 3}, type);
    int bias = builder.view(2, {3, 5}, {0, 1}, 0, type);
    int transposed = builder.view(3, {3, 5}, {1, 3}, 0, type);
    builder.add({lhs, rhs, bias}, {transposed}).mutable_matmul();
    builder.add({lhs, rhs, transposed}, {transposed}).mutable_matmul();
    auto draw = [&](const Shape &shape) {
      return at::randn(shape).mul(2).round().to(toScalarType(type));
    };
    at::Tensor a = draw({3, 4}), b = draw({4, 5}), c = draw({5});
    at::Tensor out = draw({5, 3});
    run(builder, {a, b, c, out});
    EXPECT_TRUE(out.t().equal(a.mm(b).mul(2).add(c)));
  }
}

TEST(HostMatmul, LargeMatmulsAreExactInEveryLayout) {
  constexpr int64_t kRows = 419, kDepth = 391, kColumns = 515;
  // Whole numbers, so that the order of addition does not matter.
  auto draw = [](int64_t rows, int64_t columns, int layout) {
    auto dense = [](const Shape &shape) { return at::randn(shape).round(); };
    if (layout == 2)
      return dense({rows, columns + 3}).narrow(1, 1, columns);
    return layout == 1 ? dense({columns, rows}).t() : dense({rows, columns});
  };
  for (int layouts = 0; layouts < 27; ++layouts) {
    at::Tensor lhs = draw(kRows, kDepth, layouts % 3),
               rhs = draw(kDepth, kColumns, layouts / 3 % 3),
               output = draw(kRows, kColumns, layouts / 9).fill_(NAN),
               bias = draw(1, kColumns, 0)[0], expected = lhs.mm(rhs);
    computeOnHost({lhs, rhs, at::Tensor(), output});
    EXPECT_TRUE(output.equal(expected)) << layouts;
    computeOnHost({lhs, rhs, bias, output.fill_(NAN)});
    computeOnHost({lhs, rhs, output, output});
    EXPECT_TRUE(output.equal(expected * 2 + bias)) << layouts;
  }
}

TEST(HostMatmul, FewRowsAreExactWithWeightsWhoseRowsAreWholePages) {
  at::Tensor lhs = at::randn({40, 300}).round(),
             rhs = at::randn({300, 1024}).round(),
             bias = at::randn({1024}).round(), expected = lhs.mm(rhs),
             output = expected.clone().fill_(NAN);
  computeOnHost({lhs, rhs, at::Tensor(), output});
  EXPECT_TRUE(output.equal(expected));
  computeOnHost({lhs, rhs, bias, output.fill_(NAN)});
  computeOnHost({lhs, rhs, output, output});
  EXPECT_TRUE(output.equal(expected * 2 + bias));
}

TEST_P(ExecutableTest, AnEmptyMatmulIsZero) {
  ProgramBuilder builder;
  int lhs = builder.bind({2, 3, 0});
  int rhs = builder.scratch({2, 0, 3});
  builder.add({lhs, rhs}, {builder.bind({2, 3, 3})}).mutable_matmul();
  at::Tensor out = at::full({2, 3, 3}, NAN);
  run(builder, {at::zeros({2, 3, 0}), out});
  EXPECT_TRUE(out.equal(at::zeros({2, 3, 3})));
}

TEST_P(ExecutableTest, CopiesUnderConditions) {
  ProgramBuilder builder;
  int input = builder.bind({1});
  int output = builder.bind({3});
  int absent = builder.bind({3});
  proto::Copy &copy = *builder.add({input}, {output}).mutable_copy();
  copy.set_scale(0.5);
  copy.set_add_when(builder.condition(proto::Condition::REDUCING));
  proto::Instruction &clear = builder.add({}, {absent});
  clear.mutable_copy();
  clear.set_when(builder.condition(proto::Condition::DEFERRING));

  at::Tensor out = at::full({3}, NAN);
  auto runWith = [&](std::vector<bool> conditions) {
    Call call;
    call.conditions = std::move(conditions);
    run(builder, {at::full({1}, 4.0), out, {}}, call);
  };
  runWith({false, false});
  runWith({true, false});
  EXPECT_TRUE(out.equal(at::full({3}, 4.0)));
  EXPECT_THAT([&] { runWith({false, true}); },
              failsWith("INPUT 2 of f is needed but absent"));
}

TEST_P(ExecutableTest, CallsBackToReadAndToFill) {
  ProgramBuilder builder;
  builder.add({builder.bind({3})}, {}).mutable_call_back()->set_index(7);
  builder.add({}, {builder.bind({2})}).mutable_call_back()->set_index(7);
  builder.add({0, 1}, {builder.bind({4})})
      .mutable_call_back()
      ->set_kind(proto::CallBack::BACKWARD);
  std::vector<at::Tensor> tensors{at::zeros({3}), at::zeros({2}),
                                  at::zeros({4})};
  EXPECT_THAT([&] { run(builder, tensors); }, failsWith("gave no function"));
  std::vector<Shape> calls;
  Call call;
  call.callBack = [&](const proto::CallBack &what,
                      std::span<const Operand> inputs,
                      std::span<const Operand> outputs) {
    Shape &seen = calls.emplace_back(Shape{what.kind(), what.index()});
    for (const Operand &input : inputs)
      seen.push_back(input.view->elements);
    for (const Operand &output : outputs)
      seen.push_back(-output.view->elements);
  };
  run(builder, tensors, call);
  EXPECT_EQ(calls,
            (std::vector<Shape>{{0, 7, 3}, {0, 7, -2}, {2, 0, 3, 2, -4}}));
}

/// Each call adds an input to a carried sum three times, through the arena.
class ReplayTest : public testing::Test {
protected:
  ReplayTest() {
    int input = builder.bind({2}), gradients = builder.bind({2});
    builder.getFunction().mutable_bindings(1)->set_role(
        proto::Binding::CARRIED);
    int adds = builder.condition(proto::Condition::REDUCING);
    int staged = builder.scratch({2});
    builder.add({input}, {staged}).mutable_copy();
    for (int times = 0; times < 3; ++times)
      builder.add({staged}, {gradients}).mutable_copy()->set_add_when(adds);
    executable = std::make_unique<Executable>(builder.program, makeCpuBackend);
    executable->setRecorder([this](Replayable work) {
      ++recordings;
      return work;
    });
  }

  void run(float input, const at::Tensor &gradients, bool adds = true,
           Call call = {}) {
    inputs.push_back(at::full({2}, input));
    call.bindings = {bindTensor(inputs.back(), at::kCPU),
                     bindTensor(gradients, at::kCPU)};
    call.conditions = {adds};
    executable->run("f", call);
  }

  ProgramBuilder builder;
  std::unique_ptr<Executable> executable;
  /// Kept, so that each has another address.
  std::vector<at::Tensor> inputs;
  at::Tensor sum = at::zeros({2});
  int recordings = 0;
};

TEST_F(ReplayTest, RecordsOnceAndReadsEachCallsInputs) {
  for (float input : {1, 2, 3, 4, 5})
    run(input, sum);
  EXPECT_TRUE(sum.equal(at::full({2}, 45.0)));
  EXPECT_EQ(recordings, 1);
  EXPECT_EQ(executable->countReplayed(), 9);
}

TEST_F(ReplayTest, TellsAddressesAndConditionsApart) {
  at::Tensor other = at::zeros({2});
  for (int round = 0; round < 4; ++round) {
    run(1, sum);
    run(2, other);
    run(5, sum, /*adds=*/false);
    EXPECT_TRUE(sum.equal(at::full({2}, 5.0)));
  }
  EXPECT_TRUE(other.equal(at::full({2}, 24.0)));
  EXPECT_EQ(recordings, 3);
}

TEST_F(ReplayTest, ShowsEachInstructionToAnObserver) {
  int seen = 0;
  Call call;
  call.observe = [&](const proto::Instruction &) {
    ++seen;
    return nullptr;
  };
  for (int round = 0; round < 5; ++round)
    run(1, sum, /*adds=*/true, call);
  EXPECT_EQ(seen, 20);
  EXPECT_EQ(recordings, 0);
}

TEST_P(ExecutableTest, ChecksBindings) {
  ProgramBuilder builder;
  builder.bind({2, 3});
  EXPECT_THAT([&] { run(builder, {}); }, failsWith("takes 1 bindings"));
  EXPECT_THAT([&] { run(builder, {at::zeros({7})}); },
              failsWith("must be 6 elements of F32 but is 7 of F32"));
  EXPECT_THAT([&] { run(builder, {at::zeros({6}, at::kDouble)}); },
              failsWith("but is 6 of F64"));
  EXPECT_THAT([&] { run(builder, {at::zeros({3, 2}).t()}); },
              failsWith("contiguous"));
}

TEST_P(ExecutableTest, LooksUpAndAccumulatesRows) {
  for (proto::ElementType type : {proto::F32, proto::BF16}) {
    ProgramBuilder builder;
    int table = builder.bind({4, 2}, type);
    int indices = builder.bind({4}, proto::I64);
    builder.scratch({4, 2});
    int rows = builder.view(2, {4, 2}, {}, 0, type);
    builder.add({table, indices}, {rows}).mutable_embedding();
    builder.add({rows, indices}, {table})
        .mutable_embedding_grad()
        ->set_padding(1);
    at::Tensor values = at::arange(8, toScalarType(type)).view({4, 2});
    at::Tensor expected = values * makeIndices({2, 1, 1, 3}).view({4, 1});
    run(builder, {values, makeIndices({3, 1, 0, 3})});
    EXPECT_TRUE(values.equal(expected));
    EXPECT_THAT([&] { run(builder, {values, makeIndices({3, 1, 4, 3})}); },
                failsWith(isOnHost() ? "model.py:7: index 4 is out of range"
                                     : "out of range"));
  }
}

TEST_P(ExecutableTest, DispatchesOnCopiesOfWhatItWrites) {
  ProgramBuilder builder;
  int input = builder.bind({3});
  proto::Dispatch &add =
      *builder.add({input}, {builder.bind({3})}).mutable_dispatch();
  add.set_op("aten::add_.Tensor");
  add.add_arguments()->set_input(0);
  add.add_arguments()->set_real(1.5);
  add.add_arguments()->set_symbolic_size(builder.constant(2));
  add.add_writes(0);
  add.add_picks(1);
  at::Tensor in = at::zeros({3}), out = at::zeros({3});
  run(builder, {in, out});
  EXPECT_TRUE(in.equal(at::zeros({3})) && out.equal(at::full({3}, 3.0)));

  add.mutable_arguments(2)->set_text("two");
  EXPECT_THAT([&] { run(builder, {in, out}); },
              failsWith("argument `alpha` must be Scalar"));
  add.set_op("aten::nothing");
  EXPECT_THAT([&] { run(builder, {in, out}); }, failsWith("has no op"));
}

TEST_P(ExecutableTest, DispatchesListsAndChecksResults) {
  ProgramBuilder builder;
  int input = builder.bind({2, 3});
  proto::Dispatch &sum =
      *builder.add({input}, {builder.bind({2}, proto::F64)}).mutable_dispatch();
  sum.set_op("aten::sum.dim_IntList");
  sum.add_arguments()->set_input(0);
  sum.add_arguments()->mutable_list()->add_items()->set_integer(1);
  sum.add_arguments()->set_boolean(false);
  sum.add_arguments()->set_dtype(proto::F64);
  sum.add_picks(0);
  at::Tensor in = at::randn({2, 3}), out = at::zeros({2}, at::kDouble);
  run(builder, {in, out});
  EXPECT_TRUE(out.allclose(in.to(at::kDouble).sum(1)));
  sum.mutable_arguments(3)->clear_value();
  EXPECT_THAT([&] { run(builder, {in, out}); },
              failsWith("the result is Float[2], but Double[2] was planned"));
}

TEST_P(ExecutableTest, ReadsLiterals) {
  ProgramBuilder builder;
  int output = builder.bind({3});
  builder.getFunction().add_buffers()->set_literal("\1\2\3");
  builder.add({builder.view(1, {3}, {}, 0, proto::U8)}, {output})
      .mutable_copy();
  at::Tensor out = at::zeros({3});
  run(builder, {out});
  EXPECT_TRUE(out.equal(at::arange(1.0, 4.0)));
}

TEST_P(ExecutableTest, LaunchesKernelsOnSeveralWorkers) {
  constexpr int64_t kCount = 100'001;
  ProgramBuilder builder;
  builder.addKernels(!isOnHost());
  int values = builder.bind({kCount}, proto::I64);
  int workers = builder.bind({kCount}, proto::I64);
  builder.launchCount(values, workers, 0);
  proto::Launch &launch = builder.launchCount(values, workers, kCount);

  at::set_num_threads(3);
  at::Tensor out = at::zeros({kCount}, at::kLong), ids = out.clone();
  Call call;
  call.symbols = {0, 5};
  call.seed = 2;
  run(builder, {out, ids}, call);
  EXPECT_TRUE(out.equal(at::arange(kCount) + 25));
  EXPECT_EQ(ids.diff().count_nonzero().item<int64_t>() + 1,
            isOnHost() ? 3 : kCount);
  at::set_num_threads(1);

  launch.set_symbol("other");
  EXPECT_THAT([&] { run(builder, {}); }, failsWith("no kernel named other"));
  *(isOnHost() ? builder.program.mutable_host_code()
               : builder.program.mutable_ptx()) = "no code";
  EXPECT_THAT([&] { run(builder, {}); }, failsWith("cannot load"));
}

INSTANTIATE_TEST_SUITE_P(, ExecutableTest, testing::ValuesIn(listBackends()),
                         DeviceTest::getName);

#ifdef __x86_64__
TEST(HostCode, RefusesCodeForAnotherProcessor) {
  ProgramBuilder builder;
  // No processor has both.
  builder.program.add_host_features("xop");
  builder.program.add_host_features("avx512f");
  EXPECT_THAT([&] { runOn(at::kCPU, builder, {}); },
              failsWith("which this one lacks"));
}
#endif

TEST_P(RanksTest, ARankThatRaisesTellsItsPeer) {
  ProgramBuilder builder;
  int table = builder.bind({2, 2});
  int index = builder.bind({1}, proto::I64);
  int row = builder.scratch({1, 2});
  builder.add({table, index}, {row}).mutable_embedding();
  builder.wait(builder.start(proto::Collective::ALL_GATHER, {row}, table));

  onMeshes(GetParam(), 2, [&](Mesh &mesh, int rank) {
    auto gatherRow = [&](const at::Tensor &values, int64_t row) {
      runOn(getDevice(GetParam(), rank), builder, {values, makeIndices({row})},
            {{}, {}, {}, 0, &mesh});
      mesh.agree("the next call", 0);
    };
    at::Tensor values = at::full({2, 2}, rank + 1.0);
    gatherRow(values, 0);
    EXPECT_TRUE(values.view(-1).equal(makeIndices({1, 1, 2, 2})));
    EXPECT_EQ(mesh.getBytesSent(), 8);
    // Gloo cannot say why.
    const char *heard =
        GetParam() == "gloo" ? "rank 1" : "rank 1 raised in f: index";
    EXPECT_THAT([&] { gatherRow(values, rank + 1); },
                failsWith(rank ? "out of range" : heard));
  });
}

TEST_P(RanksTest, AReductionScalesAndAdds) {
  ProgramBuilder builder;
  int terms = builder.bind({4}), piece = builder.bind({2});
  int spare = builder.bind({2});
  int adding = builder.condition(proto::Condition::REDUCING);
  int start = builder.start(proto::Collective::REDUCE_SCATTER, {terms}, piece);
  builder.wait(start);
  proto::Function &function = builder.getFunction();
  proto::Copy &store = *function.mutable_instructions(start)
                            ->mutable_collective()
                            ->mutable_store();
  store.set_scale(0.5);
  store.set_add_when(adding);
  if (!getDevice(GetParam()).is_cpu()) {
    function.mutable_instructions(start)->add_outputs(spare);
    proto::Instruction &add = *function.add_instructions();
    add.add_inputs(spare);
    add.add_outputs(piece);
    add.mutable_copy()->set_add_when(adding);
    add.mutable_copy()->set_only_adds(true);
  }

  onMeshes(GetParam(), 2, [&](Mesh &mesh, int rank) {
    at::Tensor sum = at::full({2}, NAN);
    for (bool adds : {false, true})
      runOn(getDevice(GetParam(), rank), builder,
            {at::arange(4.0) * (rank + 1), sum, at::full({2}, NAN)},
            {{}, {}, {adds}, 0, &mesh});
    EXPECT_TRUE(sum.equal((at::arange(2.0) + 2 * rank) * 3));
  });
}

INSTANTIATE_TEST_SUITE_P(, RanksTest, testing::ValuesIn(listTransports()),
                         DeviceTest::getName);

TEST(Arena, GrowsUntilReleasedAndIsNeverLentTwice) {
  Arena arena;
  arena.lend(5 << 20, [&](std::byte *outer) {
    arena.lend(64, [&](std::byte *inner) { EXPECT_NE(inner, outer); });
  });
  arena.lend(64, [](std::byte *) {});
  EXPECT_EQ(arena.getBytes(), 5 << 20);
  arena.release();
  EXPECT_EQ(arena.getBytes(), 0);
}
