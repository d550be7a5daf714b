// Checks that mapped tensors act as any tensor, and give their pages back.

#include "runtime/cpu/MappedTensor.h"

#include "runtime/cpu/Arena.h"
#include "runtime/program/Error.h"

#include <gtest/gtest.h>
#include <sys/mman.h>

using namespace dsx;

static bool isMapped(void *page) {
  unsigned char resident = 0;
  return mincore(page, 1, &resident) == 0;
}

TEST(MappedTensor, ALargeOneStartsOnAHugePageAndIsUnmappedWhenFreed) {
  at::Tensor tensor = allocateTensor({3, kHugePage + 1}, at::kByte).fill_(1);
  void *data = tensor.data_ptr();
  EXPECT_EQ(reinterpret_cast<uintptr_t>(data) % kHugePage, 0);
  EXPECT_TRUE(tensor.all().item<bool>());
  EXPECT_TRUE(isMapped(data));
  tensor.reset();
  EXPECT_FALSE(isMapped(data));
}

TEST(MappedTensor, KeepsItsValuesWhenItGrows) {
  for (int64_t size : {int64_t{0}, int64_t{5}, kHugePage}) {
    at::Tensor tensor = allocateTensor({size}, at::kFloat).fill_(2);
    tensor.resize_({size + kHugePage});
    EXPECT_EQ(tensor.narrow(0, 0, size).sum().item<int64_t>(), 2 * size);
  }
}

TEST(MappedTensor, ReportsASizeThatCannotBeHad) {
  EXPECT_THROW(allocateTensor({int64_t{1} << 60}, at::kByte), Error);
}
