// Runs each kind of instruction but attention, and compares with libtorch.

#include "runtime/cpu/Arena.h"
#include "runtime/transport/SharedLink.h"
#include "test/runtime/RunProgram.h"

#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <fstream>
#include <future>

using namespace dsx;

namespace {

at::Tensor makeIndices(const Shape &values) { return at::tensor(values); }

void addKernels(ProgramBuilder &builder) {
  std::ifstream file(DSX_TEST_KERNELS, std::ios::binary);
  builder.program.set_host_code(concat(file.rdbuf()));
}

} // namespace

TEST(Executable, MultipliesStridedViews) {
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

TEST(Executable, AnEmptyProductIsZero) {
  ProgramBuilder builder;
  int lhs = builder.bind({2, 3, 0});
  int rhs = builder.scratch({2, 0, 3});
  builder.add({lhs, rhs}, {builder.bind({2, 3, 3})}).mutable_matmul();
  at::Tensor out = at::full({2, 3, 3}, NAN);
  run(builder, {at::zeros({2, 3, 0}), out});
  EXPECT_TRUE(out.equal(at::zeros({2, 3, 3})));
}

TEST(Executable, CopiesUnderConditions) {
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

TEST(Executable, ChecksBindings) {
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

TEST(Executable, LooksUpAndAccumulatesRows) {
  ProgramBuilder builder;
  int table = builder.bind({4, 2});
  int indices = builder.bind({4}, proto::I64);
  int rows = builder.scratch({4, 2});
  builder.add({table, indices}, {rows}).mutable_embedding();
  builder.add({rows, indices}, {table})
      .mutable_embedding_grad()
      ->set_padding(1);
  at::Tensor values = at::randn({4, 2});
  at::Tensor expected = values * makeIndices({2, 1, 1, 3}).view({4, 1});
  run(builder, {values, makeIndices({3, 1, 0, 3})});
  EXPECT_TRUE(values.allclose(expected));
  EXPECT_THAT([&] { run(builder, {values, makeIndices({3, 1, 4, 3})}); },
              failsWith("model.py:7: index 4 is out of range"));
}

TEST(Executable, DispatchesOnCopiesOfWhatItWrites) {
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

TEST(Executable, DispatchesListsAndChecksResults) {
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

TEST(Executable, LaunchesKernelsOnSeveralThreads) {
  constexpr int64_t kCount = 100'001;
  ProgramBuilder builder;
  addKernels(builder);
  int values = builder.bind({kCount}, proto::I64);
  int threads = builder.bind({kCount}, proto::I64);
  proto::Launch &launch = *builder.add({}, {values, threads}).mutable_launch();
  launch.set_symbol("count");
  launch.add_scalars(builder.symbol());
  launch.set_work(builder.constant(kCount));
  launch.set_item_size(builder.constant(1));

  at::set_num_threads(3);
  at::Tensor out = at::zeros({kCount}, at::kLong), ids = out.clone();
  Call call;
  call.symbols = {5};
  call.seed = 2;
  run(builder, {out, ids}, call);
  EXPECT_TRUE(out.equal(at::arange(kCount) + 7));
  EXPECT_EQ(ids.diff().count_nonzero().item<int64_t>(), 2);
  at::set_num_threads(1);

  launch.set_symbol("other");
  EXPECT_THAT([&] { run(builder, {}); }, failsWith("no kernel named other"));
  builder.program.set_host_code("not an object file");
  EXPECT_THAT([&] { run(builder, {}); }, failsWith("cannot load"));
}

#ifdef __x86_64__
TEST(Executable, RefusesCodeForAnotherProcessor) {
  ProgramBuilder builder;
  // No processor has both.
  builder.program.add_host_features("xop");
  builder.program.add_host_features("avx512f");
  EXPECT_THAT([&] { run(builder, {}); }, failsWith("which this one lacks"));
}
#endif

TEST(Executable, ARankThatRaisesTellsItsPeer) {
  ProgramBuilder builder;
  int table = builder.bind({2, 2});
  int index = builder.bind({1}, proto::I64);
  int row = builder.scratch({1, 2});
  builder.add({table, index}, {row}).mutable_embedding();
  builder.wait(builder.start(proto::Collective::ALL_GATHER, {row}, table));

  auto segment = SharedSegment::create(getSharedLinkBytes(2));
  auto runRank = [&](int rank) {
    auto memory =
        SharedSegment::open(segment->getAddress(), getSharedLinkBytes(2));
    auto transport = std::make_shared<Transport>(
        makeSharedLink(std::move(memory), rank, 2, false),
        TransportOptions{{0, 1}, false, nullptr});
    Mesh mesh(transport, 1, Seconds(30));
    mesh.setAxes({transport});
    Call call;
    call.mesh = &mesh;
    at::Tensor values = at::full({2, 2}, rank + 1.0);
    run(builder, {values, makeIndices({0})}, call);
    EXPECT_TRUE(values.view(-1).equal(makeIndices({1, 1, 2, 2})));
    EXPECT_EQ(mesh.getBytesSent(), 8);
    EXPECT_THAT([&] { run(builder, {values, makeIndices({rank + 1})}, call); },
                failsWith(rank ? "index 2" : "rank 1 raised in f: index 2"));
  };
  auto other = std::async(std::launch::async, runRank, 1);
  runRank(0);
  other.get();
}

TEST(Arena, OnlyGrowsAndIsNeverLentTwice) {
  Arena arena;
  arena.lend(5 << 20, [&](std::byte *outer) {
    arena.lend(64, [&](std::byte *inner) { EXPECT_NE(inner, outer); });
  });
  arena.lend(64, [](std::byte *) {});
  EXPECT_EQ(arena.getBytes(), 6 << 20);
}
