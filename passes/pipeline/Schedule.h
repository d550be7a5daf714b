// A pipeline's schedule: for each rank, what it does in order.

#pragma once

#include "options/ScheduleKind.h"

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace dsx {

/// One stage's work on one micro-batch.
struct Work {
  enum class Kind : uint8_t {
    Forward,
    /// Both of the next two.
    Backward,
    InputGrad,
    WeightGrad,
  };

  auto operator<=>(const Work &) const = default;

  Kind kind;
  int stage;
  int microBatch;
};

/// A message is named by the work that produces it. Sending or receiving one
/// only starts that, on the rank's one communication stream, once the work
/// before it in the schedule is done. The work that needs a message waits for
/// it.
struct Step {
  enum class Kind : uint8_t { Compute, Send, Receive };

  bool operator==(const Step &) const = default;

  Kind kind;
  Work work;
};

/// Such as "the forward of stage 1 on micro-batch 0".
std::string describe(const Work &work);
std::string describe(const Step &step);

struct Schedule {
  int countStages() const { return static_cast<int>(rankOfStage.size()); }

  /// All the work of a step that is done on `stage`, for one micro-batch.
  std::vector<Work> listWork(int stage, int microBatch) const;
  /// The stage that takes the result of `work`, if another one does.
  std::optional<int> findConsumer(const Work &work) const;
  /// What must be done before `work`.
  std::vector<Work> listNeeds(const Work &work) const;

  std::vector<int> rankOfStage;
  int microBatches = 0;
  /// How backwards are run, if at all: as `Backward`, or from `InputGrad` on.
  std::optional<Work::Kind> backward;
  std::vector<std::vector<Step>> steps;
};

} // namespace dsx
