// Runs the instructions of a mixture of experts on each back end.

#include "test/runtime/Devices.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

using namespace dsx;

namespace {

at::Tensor makeIndices(const Shape &values) { return at::tensor(values); }

/// Whole numbers, so that matmuls are exact.
at::Tensor makeValues(const Shape &shape) {
  return at::arange(c10::multiply_integers(shape), at::kFloat).view(shape) - 3;
}

class ExpertsTest : public DeviceTest {
protected:
  static void runExperts(proto::Experts::Kind kind,
                         std::vector<at::Tensor> tensors,
                         const std::vector<at::Tensor> &results) {
    ProgramBuilder builder;
    std::vector<int> inputs, outputs;
    size_t count = tensors.size();
    tensors.insert(tensors.end(), results.begin(), results.end());
    for (const at::Tensor &tensor : tensors)
      (inputs.size() < count ? inputs : outputs)
          .push_back(builder.bind(tensor.sizes().vec(),
                                  bindTensor(tensor, at::kCPU).type));
    builder.add(inputs, outputs).mutable_experts()->set_kind(kind);
    run(builder, tensors);
  }
};

} // namespace

TEST_P(ExpertsTest, RoutesStablyWithDroppedRowsLast) {
  at::Tensor order = at::full({6}, -1), counts = at::full({3}, -1);
  auto route = [&](const Shape &experts) {
    runExperts(proto::Experts::ROUTE, {makeIndices(experts)}, {order, counts});
  };
  route({2, 3, 0, 2, 3, 2});
  EXPECT_TRUE(order.equal(makeIndices({2, 0, 3, 5, 1, 4})));
  EXPECT_TRUE(counts.equal(makeIndices({1, 0, 3})));
  // A GPU asserts this in a kernel, which cannot say more.
  bool onHost = GetParam() == "cpu";
  EXPECT_THAT(
      [&] { route({0, 0, 4, 0, 0, 0}); },
      failsWith(onHost ? "model.py:7: a token goes to expert 4, but there are 3"
                       : "a token goes to an expert that is not there"));
  EXPECT_THAT([&] { route({0, 0, -1, 0, 0, 0}); },
              failsWith(onHost ? "negative: -1" : "that is not there"));
}

TEST_P(ExpertsTest, CombiningUndoesTheOrder) {
  at::Tensor rows = makeValues({4, 2}), order = makeIndices({2, 0, 3, 1});
  at::Tensor output = at::full({4, 2}, NAN);
  runExperts(proto::Experts::COMBINE, {rows.index_select(0, order), order},
             {output});
  EXPECT_TRUE(output.equal(rows));
}

TEST_P(ExpertsTest, ListsTheExpertsOfArrivingRows) {
  at::Tensor experts = at::full({6}, -1);
  runExperts(proto::Experts::MEASURE,
             {makeIndices({2, 0, 1, 0, 2, 1}).view({2, 3})}, {experts});
  EXPECT_TRUE(experts.equal(makeIndices({0, 0, 2, 1, 1, 2})));
}

TEST_P(ExpertsTest, DroppedRowsGiveZeros) {
  at::Tensor rows = makeValues({6, 2}), weights = makeValues({3, 2, 4});
  at::Tensor output = at::full({6, 4}, NAN), expected = at::zeros({6, 4});
  auto multiply = [&](const Shape &counts) {
    runExperts(proto::Experts::GROUPED_MATMUL,
               {rows, weights, makeIndices(counts)}, {output});
  };
  multiply({2, 0, 3});
  expected.slice(0, 0, 2).copy_(rows.slice(0, 0, 2).mm(weights[0]));
  expected.slice(0, 2, 5).copy_(rows.slice(0, 2, 5).mm(weights[2]));
  EXPECT_TRUE(output.equal(expected));
  EXPECT_THAT([&] { multiply({2, 2, 3}); },
              failsWith("cannot multiply 7 of the rows [6, 2]"));
}

TEST_P(ExpertsTest, AnIdleExpertsGradientIsZero) {
  at::Tensor rows = makeValues({6, 2}), grad = makeValues({6, 4});
  at::Tensor output = at::full({3, 2, 4}, NAN), expected = at::zeros({3, 2, 4});
  runExperts(proto::Experts::GROUPED_MATMUL_GRAD,
             {rows, grad, makeIndices({2, 0, 3})}, {output});
  expected[0].copy_(rows.slice(0, 0, 2).t().mm(grad.slice(0, 0, 2)));
  expected[2].copy_(rows.slice(0, 2, 5).t().mm(grad.slice(0, 2, 5)));
  EXPECT_TRUE(output.equal(expected));
}

INSTANTIATE_TEST_SUITE_P(, ExpertsTest, testing::ValuesIn(listBackends()),
                         DeviceTest::getName);
