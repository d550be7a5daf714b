// What the executor needs of a device: memory, and a way to compute.

#pragma once

#include "runtime/executor/Plan.h"

#include <functional>
#include <memory>

namespace dsx {

/// A view with its address.
struct Operand {
  std::byte *data;
  const PlannedView *view;
};

/// One instruction in one call.
struct Task {
  const proto::Instruction &instruction;
  std::span<const Operand> inputs;
  std::span<const Operand> outputs;
  /// The values of Program.sizes and of Function.conditions.
  std::span<const int64_t> sizes;
  const std::vector<bool> &conditions;
  uint64_t seed;
};

/// A device, holding what it loaded of one program.
class Backend {
public:
  using Action = std::function<void(const Task &)>;

  virtual ~Backend() = default;

  /// Finds the code for any instruction but a collective, a move, a wait or a
  /// call back. The action is valid as long as the back end is.
  virtual Action prepare(const proto::Instruction &instruction) = 0;

  /// An aligned copy of `bytes` on the device, which lives as the back end
  /// does.
  virtual std::byte *keep(std::string_view bytes) = 0;

  /// Memory of the device's own allocator, for sizes that no plan could know.
  virtual std::shared_ptr<std::byte> allocate(int64_t bytes) = 0;

  /// Copies within the device, or without `from` writes zeros.
  virtual void copy(std::byte *to, const std::byte *from, int64_t bytes) = 0;

  /// Starts a copy to or from offloaded memory, beside the computation. What
  /// comes after a call of the result sees it done.
  virtual std::function<void()> startMove(std::byte *to, const std::byte *from,
                                          int64_t bytes) = 0;

  /// The elements of each of some i64 tensors. This waits for a device, once.
  virtual std::vector<std::vector<int64_t>>
  read(std::span<const Operand> counts) = 0;

  /// Calls `body` with an arena of at least `bytes`, and with the thread in the
  /// state that actions expect.
  virtual void enter(int64_t bytes,
                     const std::function<void(std::byte *arena)> &body) = 0;
};

using BackendFactory =
    std::function<std::unique_ptr<Backend>(const proto::Program &)>;

} // namespace dsx
