// Compares each path of attention on each back end with the formula,
// differentiated by autograd.

#include "runtime/program/MemoryUsage.h"
#include "test/runtime/Devices.h"

#include <ATen/Parallel.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/full.h>
#include <ATen/ops/promote_types.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>

using namespace dsx;

namespace {

struct Problem {
  at::Tensor query = at::randn({2, 4, 6, 8});
  at::Tensor key = at::randn({2, 2, 8, 8});
  at::Tensor value = at::randn({2, 2, 8, 8});
  at::Tensor mask;
  bool maskGrad = false;
  bool causal = false;
  double dropout = 0;
  uint64_t seed = 0;
  Shape origin;
  /// Of the operands but the mask, as the instruction gets them.
  at::ScalarType type = at::kFloat;

  std::vector<at::Tensor> getOperands() const {
    std::vector<at::Tensor> operands{query, key, value};
    if (mask.defined())
      operands.push_back(mask);
    return operands;
  }
};

class AttentionTest : public DeviceTest {};

at::Tensor makeOutput(at::IntArrayRef shape, at::ScalarType type) {
  return at::full(shape, NAN, type);
}

void runAttention(const Problem &problem, std::vector<at::Tensor> tensors,
                  const std::vector<at::Tensor> &outputs, bool backward) {
  for (const at::Tensor &operand : problem.getOperands())
    tensors.push_back(operand.is_same(problem.mask) ? operand
                                                    : operand.to(problem.type));
  ProgramBuilder builder;
  auto bindAll = [&](const std::vector<at::Tensor> &list) {
    std::vector<int> views;
    views.reserve(list.size());
    for (const at::Tensor &tensor : list)
      views.push_back(builder.bind(tensor.sizes().vec(),
                                   bindTensor(tensor, at::kCPU).type));
    return views;
  };
  std::vector<int> inputs = bindAll(tensors);
  proto::Attention &attention =
      *builder.add(inputs, bindAll(outputs)).mutable_attention();
  attention.set_backward(backward);
  attention.set_scale(0.3);
  attention.set_causal(problem.causal);
  attention.set_dropout(problem.dropout);
  for (int64_t size : problem.origin)
    attention.add_origin(builder.constant(size));
  tensors.insert(tensors.end(), outputs.begin(), outputs.end());
  Call call;
  call.seed = problem.seed;
  runOn(getDevice(AttentionTest::GetParam()), builder, tensors, call);
}

std::vector<at::Tensor> runForward(const Problem &problem) {
  std::vector<int64_t> shape = problem.query.sizes().vec();
  shape[3] = problem.value.size(3);
  std::vector outputs{makeOutput(shape, problem.type),
                      makeOutput(problem.query.sizes().slice(0, 3),
                                 at::promote_types(problem.type, at::kFloat))};
  runAttention(problem, {}, outputs, false);
  return outputs;
}

/// With the identity for values, the output is the weights after dropout.
at::Tensor findKept(Problem problem) {
  problem.value = at::eye(problem.key.size(2))
                      .repeat({problem.key.size(0), problem.key.size(1), 1, 1});
  return runForward(problem)[0].ne(0);
}

void expectFormula(const Problem &problem) {
  std::vector<at::Tensor> leaves;
  for (const at::Tensor &operand : problem.getOperands())
    leaves.push_back(
        operand.clone().requires_grad_(operand.is_floating_point()));
  at::Tensor scores =
      leaves[0].matmul(leaves[1].repeat_interleave(2, 1).mT()) * 0.3;
  if (problem.causal)
    scores = scores + at::full(scores.sizes().slice(2), -INFINITY).triu(1);
  if (problem.mask.defined())
    scores = problem.mask.is_floating_point()
                 ? scores + leaves[3]
                 : scores.masked_fill(problem.mask.logical_not(), -INFINITY);
  at::Tensor weights = at::_safe_softmax(scores, -1);
  if (problem.dropout > 0)
    weights = weights * findKept(problem) / (1 - problem.dropout);
  at::Tensor expected = weights.matmul(leaves[2].repeat_interleave(2, 1));
  at::Tensor grad = at::randn(expected.sizes());
  expected.backward(grad);

  std::vector<at::Tensor> results = runForward(problem);
  auto isClose = [&](const at::Tensor &found, const at::Tensor &wanted) {
    double tolerance = c10::elementSize(problem.type) == 2 ? 1e-2 : 1e-5;
    return found.to(at::kFloat).allclose(wanted, 10 * tolerance, tolerance);
  };
  EXPECT_TRUE(isClose(results[0], expected));
  EXPECT_TRUE(isClose(results[1], scores.logsumexp(-1).nan_to_num(0, 0, 0)));
  std::vector<at::Tensor> grads;
  grads.reserve(4);
  for (int index = 0; index < 3 + problem.maskGrad; ++index)
    grads.push_back(makeOutput(leaves[index].sizes(),
                               index < 3 ? problem.type : at::kFloat));
  runAttention(problem, {grad.to(problem.type), results[0], results[1]}, grads,
               true);
  for (size_t index = 0; index < grads.size(); ++index)
    EXPECT_TRUE(isClose(grads[index], leaves[index].grad())) << index;
}

} // namespace

TEST_P(AttentionTest, MatchesTheFormula) {
  for (int variant = 0; variant < 32; ++variant) {
    SCOPED_TRACE(variant);
    Problem problem;
    problem.causal = variant & 1;
    problem.dropout = variant & 2 ? 0.25 : 0;
    if (variant & 4)
      problem.value = at::randn({2, 2, 8, 3});
    if (variant / 8 == 1) {
      // Left padding: with `causal`, the first queries see no key.
      problem.mask = at::full({2, 1, 1, 8}, true);
      problem.mask[1].narrow(-1, 0, 2).fill_(false);
    } else if (variant / 8 > 1) {
      problem.mask = at::randn({1, 4, 6, 8});
      problem.maskGrad = variant / 8 == 3;
    }
    expectFormula(problem);
  }
}

TEST_P(AttentionTest, TakesOtherTypesAndUnalignedSizes) {
  for (at::ScalarType type : {at::kHalf, at::kDouble})
    for (int variant = 0; variant < 16; ++variant) {
      SCOPED_TRACE(testing::Message() << type << ", " << variant);
      Problem problem;
      problem.type = type;
      problem.query = at::randn({2, 4, variant & 1 ? 5 : 3, 5});
      problem.key = at::randn({2, 2, 5, 5});
      problem.value = at::randn({2, 2, 5, 5});
      problem.causal = variant & 2;
      problem.dropout = variant & 4 ? 0.25 : 0;
      if (variant & 8)
        problem.mask = at::randn({2, 1, 1, 5});
      expectFormula(problem);
    }
}

TEST_P(AttentionTest, PartsCoverAllSequencesAndHeads) {
  int threads = at::get_num_threads();
  at::set_num_threads(1);
  // Parts of two sequences, one sequence, two groups and one group.
  for (int64_t length : {80, 160, 250, 400})
    for (int variant = 0; variant < 3; ++variant) {
      SCOPED_TRACE(testing::Message() << length << ", " << variant);
      Problem problem;
      problem.query = at::randn({3, 6, length, 32}) * 0.1;
      problem.key = at::randn({3, 3, 8, 32});
      problem.value = at::randn({3, 3, 8, 32});
      if (variant > 0)
        problem.mask = variant == 1 ? at::randn({3, 1, 1, 8})
                                    : at::randn({1, 6, length, 8});
      expectFormula(problem);
    }
  at::set_num_threads(threads);
}

TEST_P(AttentionTest, DropoutFollowsTheSeed) {
  Problem problem;
  problem.dropout = 0.25;
  at::Tensor first = findKept(problem);
  EXPECT_NEAR(first.to(at::kFloat).mean().item<float>(), 0.75, 0.08);
  EXPECT_FALSE(first[0].equal(first[1]));
  EXPECT_TRUE(findKept(problem).equal(first));
  problem.seed = 1;
  EXPECT_FALSE(findKept(problem).equal(first));
}

TEST_P(AttentionTest, APartDropsWhatTheWholeDoes) {
  if (!isOnHost())
    GTEST_SKIP() << "a GPU's kernels number the elements themselves";
  Problem whole;
  whole.dropout = 0.5;
  Problem part = whole;
  // The second sequence, the second group of heads, and two runs of positions.
  part.origin = {1, 2, 1, 2, 2, 2, 1, 3};
  at::Tensor queries = at::tensor(Shape{1, 2, 5}),
             keys = at::tensor(Shape{2, 6, 7});
  auto cut = [](const at::Tensor &tensor, const at::Tensor &positions) {
    return tensor.chunk(2, 0)[1].chunk(2, 1)[1].index_select(2, positions);
  };
  part.query = cut(whole.query, queries);
  part.key = cut(whole.key, keys);
  part.value = cut(whole.value, keys);
  EXPECT_TRUE(findKept(part).equal(
      cut(findKept(whole), queries).index_select(3, keys)));
}

TEST_P(AttentionTest, PartsDropApartAndTheirGradientsFollow) {
  Problem problem;
  problem.dropout = 0.25;
  const Shape whole{0, 0, 0, 6, 0, 0, 8, 0};
  problem.origin = whole;
  at::Tensor first = findKept(problem);
  // The first sequence, head, query and key.
  for (int start : {0, 1, 2, 5}) {
    SCOPED_TRACE(start);
    problem.origin = whole;
    problem.origin[start] = 8;
    EXPECT_FALSE(findKept(problem).equal(first));
    expectFormula(problem);
  }
}

TEST_P(AttentionTest, TakesLongSequencesInBlocksOfQueries) {
  constexpr int64_t kQueries = kQueriesInBlock + 9;
  Problem problem;
  problem.query = at::randn({1, 4, kQueries, 8});
  problem.key = at::randn({1, 2, kQueries, 8});
  problem.value = at::randn({1, 2, kQueries, 4});
  problem.mask = at::randn({1, 1, kQueries, kQueries});
  problem.maskGrad = problem.causal = true;
  problem.dropout = 0.3;
  expectFormula(problem);
}

INSTANTIATE_TEST_SUITE_P(, AttentionTest, testing::ValuesIn(listBackends()),
                         DeviceTest::getName);
