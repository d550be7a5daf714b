// Host memory for the buffers that live only during a call.

#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>

namespace dsx {

/// Pages of this size make first touches much cheaper.
constexpr int64_t kHugePage = int64_t{2} << 20;

/// It shrinks only on request, so a steady step neither allocates nor faults
/// pages in.
class Arena {
public:
  Arena() = default;
  Arena(const Arena &) = delete;
  Arena &operator=(const Arena &) = delete;
  ~Arena();

  /// The one that all programs of the process share.
  static Arena &getShared();

  /// Lends at least `bytes` to `body`. A call made meanwhile, by another thread
  /// or by a custom op, gets memory of its own.
  void lend(int64_t bytes, const std::function<void(std::byte *)> &body);
  /// Gives the memory back to the system, unless it is lent.
  void release();
  /// The most that has been asked for.
  int64_t getBytes() const { return used; }

private:
  void grow(int64_t bytes);

  std::byte *data = nullptr;
  int64_t capacity = 0;
  std::atomic<int64_t> used = 0;
  std::atomic<bool> lent = false;
};

} // namespace dsx
