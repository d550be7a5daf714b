// Tensors in a file, the instruction that moves them, and the count of a
// program's memory.

#include "runtime/cpu/OffloadFile.h"
#include "runtime/program/MemoryUsage.h"
#include "test/runtime/Devices.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/zeros.h>

#include <random>

using namespace dsx;

namespace {

std::byte *getBytes(const at::Tensor &tensor) {
  return static_cast<std::byte *>(tensor.data_ptr());
}

class MoveTest : public DeviceTest {};

} // namespace

TEST(OffloadFile, CopiesAndMappingsAgree) {
  auto file = std::make_shared<OffloadFile>(testing::TempDir());
  std::seed_seq seed{1};
  std::mt19937 random(seed);
  for (int turn = 0; turn < 50; ++turn) {
    auto bytes = static_cast<int64_t>(1 + random() % 20000);
    auto start = static_cast<int64_t>(random() % bytes);
    at::Tensor stored = file->allocate(bytes);
    EXPECT_FALSE(stored.any().item<bool>());
    at::Tensor given = at::randint(100, {bytes - start}, at::kByte),
               back = at::zeros({bytes - start}, at::kByte);
    OffloadFile::copy(getBytes(stored) + start, getBytes(given), bytes - start);
    stored.add_(1);
    OffloadFile::releasePages();
    OffloadFile::copy(getBytes(back), getBytes(stored) + start, bytes - start);
    EXPECT_TRUE(back.equal(given.add(1)));
  }
}

TEST(OffloadFile, SaysWhatIsWrongWithTheDisk) {
  EXPECT_THAT([] { OffloadFile("/no/such/folder"); },
              failsWith("No such file"));
  auto file = std::make_shared<OffloadFile>(testing::TempDir());
  EXPECT_THAT([&] { file->allocate(int64_t{1} << 62); },
              failsWith("The disk is full"));
}

TEST_P(MoveTest, MovesAreOrderedWithTheWorkAroundThem) {
  ProgramBuilder builder;
  int home = builder.bind({1000}), room = builder.scratch({1000});
  builder.add({home}, {room}).mutable_move();
  builder.wait(0);
  builder.add({room}, {room}).mutable_copy()->set_scale(2);
  builder.add({room}, {home}).mutable_move();
  builder.wait(3);
  at::Tensor values = at::arange(1000, at::kFloat);
  run(builder, {values});
  EXPECT_TRUE(values.equal(at::arange(1000, at::kFloat).mul(2)));
}

TEST_P(MoveTest, AUseInFlightIsRefused) {
  ProgramBuilder builder;
  int home = builder.bind({4}), room = builder.scratch({4});
  builder.add({home}, {room}).mutable_move();
  builder.add({}, {room}).mutable_copy();
  builder.wait(0);
  EXPECT_THAT([&] { run(builder, {at::zeros({4})}); }, failsWith("in flight"));
}

TEST(MemoryUsage, CountsStateAndArenaButNotWhatIsOffloaded) {
  ProgramBuilder builder;
  builder.add({builder.bind({16})}, {builder.scratch({16})}).mutable_copy();
  proto::Bucket &bucket = *builder.program.mutable_interface()->add_buckets();
  bucket.set_elements(100);
  bucket.set_trained(true);
  MemoryUsage memory = countMemoryUsage(builder.program, {}, false).at(0);
  EXPECT_EQ(memory.state, 4 * 400);
  EXPECT_EQ(memory.temporaries, 64);
  EXPECT_EQ(memory.passing, 64);

  bucket.add_offloaded(proto::Binding::GRADIENTS);
  memory = countMemoryUsage(builder.program, {}, false).at(0);
  EXPECT_EQ(memory.state, 400);
  EXPECT_EQ(memory.temporaries, 3 * 400);
}

INSTANTIATE_TEST_SUITE_P(, MoveTest, testing::ValuesIn(listBackends()),
                         DeviceTest::getName);
