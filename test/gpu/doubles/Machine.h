// The imaginary GPUs behind the doubles of the driver, of NCCL and of PyTorch's
// device.
//
// A stream is a thread. Each job knows which jobs of other streams it is
// ordered after, so two that touch the same bytes without an event between them
// are a fault whichever happens to run first. The host cannot dereference a
// device's pointers.

#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#define DSX_EXPORT extern "C" __attribute__((visibility("default")))

namespace dsx::doubles {

constexpr int kDevices = 8;
constexpr int kMultiprocessors = 132;

class Stream;

/// A place in a stream, with the last job of each stream that comes before it.
struct Mark {
  Stream *stream = nullptr;
  std::map<const Stream *, uint64_t> seen;

  bool isReached() const;
};

struct Job {
  /// The host's view of a device's bytes. Throws unless they lie in one live
  /// allocation of this job's device, and notes a race if there is one.
  std::byte *touch(uint64_t address, int64_t bytes, bool writes) const;

  std::string name;
  Mark mark;
};

/// Streams are never destroyed.
class Stream {
public:
  explicit Stream(int device);
  static Stream &getDefault(int device);

  /// If `work` throws, that is a fault.
  void push(std::string name, std::function<void(const Job &)> work);
  Mark getMark();
  void follow(const Mark &other);
  bool hasDone(uint64_t job) const { return done >= job; }

  const int device;
  /// Whether NCCL has work for it that is not yet queued.
  std::atomic<bool> reserved = false;

private:
  friend void block(const Mark &mark);
  void serve();

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> queue;
  Mark last;
  std::atomic<uint64_t> done = 0;
};

/// Holds up the calling thread only for the double's own sake.
void block(const Mark &mark);
/// The same as the program sees it: counted, and all later work comes after.
void synchronize(const Mark &mark);
void synchronizeDevice(int device);
void countSynchronization();

/// As PyTorch's allocator does, this hands a freed block at once to the next
/// taker on the stream that it was made for. New memory holds NaNs.
uint64_t allocate(Stream &stream, int64_t bytes);
void release(uint64_t address);

struct Extent {
  uint64_t begin = 0;
  uint64_t end = 0;
  std::byte *data = nullptr;
};
/// The allocation that holds `address`; empty if there is none on `device`.
Extent findAllocation(int device, uint64_t address);

/// Keeps an object until the process ends, where a leak checker can reach it.
template <typename Object>
Object *keepForGood(Object *object) {
  static std::mutex mutex;
  static auto &kept = *new std::deque<Object *>;
  std::scoped_lock lock(mutex);
  return kept.emplace_back(object);
}

void noteFault(const std::string &what);

/// The device of the thread's current context, or -1.
int getCurrentDevice();

} // namespace dsx::doubles
