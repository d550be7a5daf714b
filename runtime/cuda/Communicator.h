// One rank's NCCL communicator. It is of the kind that does not block, because
// only those can be aborted at any moment.

#pragma once

#include "runtime/cuda/Libraries.h"
#include "runtime/transport/Transport.h"

#include <mutex>
#include <span>

namespace dsx {

/// Any thread may call, within a Gpu::Scope. Members throw dsx::Error. After
/// one that starts something, only `isBusy` and `abort` may be called until
/// `isBusy` is false; by then the work is on its stream.
class Communicator {
public:
  static std::string makeId(const Nccl &nccl);

  /// Starts to connect. Its kernels have at most `mostBlocks`.
  Communicator(const Nccl &nccl, const std::string &id, int rank, int ranks,
               int mostBlocks);
  Communicator(const Communicator &) = delete;
  Communicator &operator=(const Communicator &) = delete;
  ~Communicator() { abort(); }

  void start(const Transfer &transfer, CUstream stream);
  /// A gather without an input or a reduce-scatter, with any `shares`.
  void startByRows(const Transfer &transfer, const Shares &shares,
                   CUstream stream);
  void start(std::span<const Message> messages, CUstream stream);
  /// Starts to flush what has been sent.
  void startLeaving();
  /// Ends what `startLeaving` began.
  void leave();

  /// Also throws for errors that have occurred in the background.
  bool isBusy();

  /// Stops the rank's work on the GPU, and leaves. Never throws.
  void abort();

private:
  ncclComm_t getHandle() const;

  const Nccl &nccl;
  int rank;
  int ranks;
  std::mutex mutex;
  ncclComm_t handle = nullptr;
};

} // namespace dsx
