// Runs one rank's schedule of a pipeline: calls its functions in turn, and
// moves what they send.

#pragma once

#include "runtime/program/Program.pb.h"
#include "runtime/transport/Mesh.h"

#include <functional>
#include <span>

namespace dsx {

inline constexpr int kPipelineAxis = 0;

/// The caller owns all tensors. Each function is given a micro-batch.
struct ScheduleHooks {
  using Bytes = std::span<std::byte>;

  std::function<void(int, const proto::Function &)> call;
  /// The memory of each of the function's `sends`, allocated if need be.
  std::function<std::vector<Bytes>(int, const proto::Function &)> bindMessages;
  /// Says that no step or transfer needs these saved activations, or this
  /// message, any more.
  std::function<void(int, proto::Binding::Role, int index)> release;
};

/// Which of a schedule's steps to run.
enum class SchedulePart : uint8_t { All, Forwards, Backwards };

/// `programs` has that of each micro-batch. Steps of functions that it lacks
/// are passed over. If this throws, abort `mesh` before freeing any message.
void runSchedule(const proto::Schedule &schedule, SchedulePart part,
                 std::span<const proto::Program *const> programs, Mesh &mesh,
                 const ScheduleHooks &hooks);

} // namespace dsx
