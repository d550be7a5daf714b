// Runs the blocks of a GPU kernel on the host, with a coroutine for each
// thread. Programs for `--target cuda:simulated` call into this library.
//
// A warp runs ahead as far as barriers let it, and the order of warps changes
// from block to block, so a missing barrier gives wrong results. So does
// reading shared memory that was never written, which holds NaNs.

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#define DSX_EXPORT extern "C" __attribute__((visibility("default")))

namespace {

constexpr int64_t kWarp = 32;
constexpr size_t kStackBytes = 64 << 10;
/// What a kernel may declare without opting in to more.
constexpr size_t kSharedBytes = 48 << 10;

using ThreadFunction = void (*)(void *const *, const int64_t *, uint64_t,
                                int64_t, int64_t);

enum class State : uint8_t { Running, AtShuffle, AtBarrier, Done };

struct Thread {
  ucontext_t context{};
  std::vector<std::byte> stack = std::vector<std::byte>(kStackBytes);
  State state = State::Done;
  /// What it offers to a shuffle, from how far it takes, and what it gets.
  uint32_t offered = 0, distance = 0, received = 0;
};

struct Simulator {
  std::mutex mutex;
  ThreadFunction function = nullptr;
  void *const *views = nullptr;
  const int64_t *scalars = nullptr;
  uint64_t seed = 0;
  int64_t block = 0, current = 0;
  std::vector<Thread> threads;
  ucontext_t scheduler{};
  alignas(64) std::array<uint8_t, kSharedBytes> shared{};
  const char *fault = nullptr;
  /// Blocks, shuffles, barriers and 16-byte accesses, for tests to see.
  std::array<int64_t, 4> counts{};
};
Simulator gpu;

void suspend(State state) {
  Thread &thread = gpu.threads[gpu.current];
  thread.state = state;
  swapcontext(&thread.context, &gpu.scheduler);
}

void runThread() {
  gpu.function(gpu.views, gpu.scalars, gpu.seed, 0, 0);
  suspend(State::Done);
}

bool allAre(std::span<const Thread> threads, State state) {
  return std::ranges::all_of(
      threads, [&](const Thread &thread) { return thread.state == state; });
}

/// Runs a warp until its threads do not all meet at a shuffle.
void runWarp(int64_t first) {
  std::span<Thread> warp = std::span(gpu.threads).subspan(first, kWarp);
  while (true) {
    for (gpu.current = first; gpu.current < first + kWarp; ++gpu.current)
      swapcontext(&gpu.scheduler, &gpu.threads[gpu.current].context);
    if (!allAre(warp, State::AtShuffle))
      return;
    ++gpu.counts[1];
    for (uint32_t lane = 0; lane < kWarp; ++lane)
      warp[lane].received = warp[(lane ^ warp[lane].distance) % kWarp].offered;
  }
}

void runBlock() {
  ++gpu.counts[0];
  gpu.shared.fill(0xFF);
  for (Thread &thread : gpu.threads) {
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
    makecontext(&thread.context, runThread, 0);
  }
  int64_t count = std::ssize(gpu.threads);
  while (true) {
    for (int64_t first = 0; first < count; first += kWarp)
      runWarp(gpu.block % 2 ? first : count - kWarp - first);
    if (!allAre(gpu.threads, State::AtBarrier))
      break;
    ++gpu.counts[2];
  }
  if (!allAre(gpu.threads, State::Done))
    gpu.fault = "not all threads reached a barrier or a shuffle";
}

} // namespace

DSX_EXPORT void dsxRunBlocks(void *const *views, const int64_t *scalars,
                             uint64_t seed, int64_t begin, int64_t end,
                             ThreadFunction function, int64_t threads) {
  std::scoped_lock lock(gpu.mutex);
  if (threads < kWarp || threads > 1024 || threads % kWarp != 0) {
    gpu.fault = "a block must be whole warps, and at most 1024 threads";
    return;
  }
  gpu.function = function;
  gpu.views = views;
  gpu.scalars = scalars;
  gpu.seed = seed;
  gpu.threads.resize(threads);
  for (gpu.block = end - 1; gpu.block >= begin; --gpu.block)
    runBlock();
}

DSX_EXPORT int64_t dsxGetBlock() { return gpu.block; }
DSX_EXPORT int64_t dsxGetThread() { return gpu.current; }
DSX_EXPORT void *dsxGetShared() { return gpu.shared.data(); }
DSX_EXPORT void dsxBarrier() { suspend(State::AtBarrier); }

DSX_EXPORT uint32_t dsxShuffleXor(uint32_t value, uint32_t distance) {
  Thread &thread = gpu.threads[gpu.current];
  thread.offered = value;
  thread.distance = distance;
  suspend(State::AtShuffle);
  return thread.received;
}

/// Ends the thread before an access that would fault.
DSX_EXPORT void dsxCheckAlignment(int64_t address, int64_t bytes) {
  gpu.counts[3] += bytes == 16 ? 1 : 0;
  if (address % bytes == 0)
    return;
  gpu.fault = "an access is not aligned";
  suspend(State::Done);
}

/// The last fault since this was called, or null.
DSX_EXPORT const char *dsxTakeFault() {
  return std::exchange(gpu.fault, nullptr);
}

DSX_EXPORT int64_t dsxGetCount(int64_t index) { return gpu.counts.at(index); }
