// Kernels that allocate as libtorch's do, and some that do not.

#include "runtime/libtorch/InPlace.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>

namespace dsx {
namespace {

TEST(InPlace, AResultLandsInItsPlaceInAnyOrderOfDimensions) {
  at::Tensor place = at::zeros({3, 5, 4}).transpose(0, 1);
  at::Tensor result = computeInto(place, [] {
    return std::vector{
        at::empty({3, 5, 4}, at::kFloat).fill_(7).transpose(0, 1)};
  })[0];
  EXPECT_EQ(result.data_ptr(), place.data_ptr());
  EXPECT_TRUE(place.eq(7).all().item<bool>());
}

TEST(InPlace, ResultsThatLandInOtherPlacesAreMovedOut) {
  std::vector places{at::zeros({4, 4}), at::zeros({4, 4}), at::zeros({4, 4})};
  at::Tensor values = at::arange(16.0).view({4, 4});
  std::vector<at::Tensor> results = computeInto(places, [&] {
    at::Tensor second = at::empty_like(values).fill_(2);
    at::Tensor first = at::empty_like(values).fill_(1);
    return std::vector{first, second, at::empty_like(values).copy_(values).t()};
  });
  for (size_t index = 0; index < places.size(); ++index)
    storeResult(places[index], results[index]);
  EXPECT_TRUE(places[0].eq(1).all().item<bool>());
  EXPECT_TRUE(places[1].eq(2).all().item<bool>());
  EXPECT_TRUE(places[2].equal(values.t()));
}

TEST(InPlace, NothingElseGetsAPlace) {
  at::Tensor place = at::zeros({4, 4}),
             gapped = at::zeros({4, 8}).narrow(1, 0, 4);
  computeInto({place, gapped}, [&] {
    at::empty({4, 4}, at::kInt).fill_(1);
    at::empty({2, 8}, at::kFloat).fill_(1);
    at::empty_strided({4, 4}, {8, 1}, at::kFloat).fill_(1);
    return std::vector<at::Tensor>();
  });
  EXPECT_ANY_THROW(
      computeInto(place, [] { return std::vector{at::empty({-1})}; }));
  at::empty_like(place).fill_(1);
  EXPECT_FALSE(place.any().item<bool>() || gapped.any().item<bool>());
}

} // namespace
} // namespace dsx
