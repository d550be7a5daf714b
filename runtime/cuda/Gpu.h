// One GPU as PyTorch and the driver both see it: its context, PyTorch's current
// stream, events, and the arena.

#pragma once

#include "runtime/cuda/Libraries.h"

#include <ATen/core/Tensor.h>

#include <functional>
#include <mutex>

namespace dsx {

class Gpu {
public:
  /// Throws dsx::Error if there is no driver or the GPU is too old.
  Gpu(c10::Device device, const std::string &driverPath);
  Gpu(const Gpu &) = delete;
  Gpu &operator=(const Gpu &) = delete;
  ~Gpu();

  /// Makes the GPU's context the thread's for a while. PyTorch does that only
  /// in threads that have already launched something.
  class Scope {
  public:
    explicit Scope(const Gpu &gpu);
    Scope(const Scope &) = delete;
    Scope &operator=(const Scope &) = delete;
    ~Scope();

  private:
    const Driver &driver;
    bool pushed;
  };

  /// What to compile for, such as "sm_90".
  const std::string &getChip() const { return chip; }
  int getMultiprocessors() const { return multiprocessors; }
  /// The same in all processes that use this GPU, however they number it.
  std::string getIdentity() const;

  /// PyTorch's, on this thread. All computation goes there.
  CUstream getCurrentStream() const;
  /// One that does not take turns with the default stream. A lower `priority`
  /// is sooner.
  CUstream createStream(int priority = 0) const;

  /// Lends at least `bytes` to `body`, for use on the current stream. A call
  /// made meanwhile gets memory of its own. An arena that it outgrows goes back
  /// to the driver, if it `mayWait`.
  void lendArena(int64_t bytes, bool mayWait,
                 const std::function<void(std::byte *)> &body);
  /// Follows the release of `bytes`. If they are many, waits for the GPU and
  /// frees what PyTorch's allocator has cached. It would cut small tensors from
  /// a large block, and could then never free the rest.
  void returnOutgrown(int64_t bytes) const;
  int64_t getArenaBytes();
  void releaseArena();

  const Driver driver;
  const c10::Device device;

private:
  struct Arena {
    at::Tensor memory;
    CUstream stream = nullptr;
  };

  CUdevice handle = 0;
  CUcontext context = nullptr;
  std::string chip;
  int multiprocessors = 0;
  std::mutex mutex;
  /// Empty while it is lent.
  Arena arena;
};

/// The end of the work that is on a stream when this is made. It is made and
/// used within a Gpu::Scope.
class Event {
public:
  Event(const Gpu &gpu, CUstream stream);

  /// What is queued on `stream` from now on waits for the event.
  void precede(CUstream stream) const;
  bool isReached() const;

private:
  const Driver *driver;
  std::shared_ptr<CUevent_st> handle;
};

} // namespace dsx
