// The chunked scan, against values that can be worked out by hand.

#include "runtime/libtorch/Scan.h"

#include "runtime/program/Error.h"

#include <ATen/ops/tensor.h>
#include <gtest/gtest.h>

#include <numbers>

using namespace dsx;

namespace {

/// One head with one number for its state.
at::Tensor makeTokens(const std::vector<double> &values) {
  return at::tensor(values).view({1, -1, 1, 1});
}

class ScanTest : public testing::TestWithParam<int64_t> {
protected:
  static constexpr double half = -std::numbers::ln2;
  at::Tensor ones = makeTokens({1, 1, 1, 1, 1});
  at::Tensor values = makeTokens({2, 4, 8, 6, 10});
  at::Tensor initial = makeTokens({4});
  /// The fourth token starts a segment.
  at::Tensor decay = makeTokens(
      {half, half, half, -std::numeric_limits<double>::infinity(), half});
};

} // namespace

TEST_P(ScanTest, DecaysAndStartsAnew) {
  auto results = computeScan({ones, ones, values, decay, initial}, GetParam());
  EXPECT_TRUE(results[0].allclose(makeTokens({4, 6, 11, 6, 13})));
  EXPECT_TRUE(results[1].allclose(makeTokens({13})));
  EXPECT_EQ(results[2].size(1), (5 + GetParam() - 1) / GetParam());
}

TEST_P(ScanTest, TheDeltaRuleMovesTheStateTowardsTheValue) {
  auto results = computeScan({ones, ones, values, decay, initial, ones.div(2)},
                             GetParam());
  EXPECT_TRUE(results[0].allclose(makeTokens({2, 2.5, 4.625, 3, 5.75})));
}

TEST_P(ScanTest, NoGradientCrossesASegment) {
  at::Tensor states =
      computeScan({ones, ones, values, decay, initial}, GetParam())[2];
  auto grads = computeScanGrad(
      {ones, initial.mul(0), ones, ones, values, decay, states}, GetParam());
  EXPECT_TRUE(grads[2].allclose(makeTokens({1.75, 1.5, 1, 1.5, 1})));
  EXPECT_TRUE(grads[3].allclose(makeTokens({3.5, 3, 3, 0, 3})));
  EXPECT_TRUE(grads[4].allclose(makeTokens({0.875})));
}

TEST_P(ScanTest, RefusesShapesThatDoNotFit) {
  EXPECT_THROW(computeScan({ones, initial, values, decay, initial}, GetParam()),
               Error);
}

INSTANTIATE_TEST_SUITE_P(Chunks, ScanTest, testing::Values(1, 2, 64));
