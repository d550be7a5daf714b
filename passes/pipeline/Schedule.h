// A pipeline's schedule: for each rank, what it does in order.

#pragma once

#include "options/ScheduleKind.h"

#include <compare>
#include <cstdint>
#include <map>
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

// The simulator plays a schedule through on all ranks, to prove that it ends
// and to see what it costs. As with NCCL, a send lasts until its receive is
// under way, messages carry no names, and a rank's messages go in the order
// they were started.

/// For one micro-batch. Times are in any one unit.
struct StageCosts {
  double forward = 1;
  double inputGrad = 1;
  double weightGrad = 1;
  /// Of a message that the stage sends.
  double send = 0;
  /// What the forward of the first micro-batch takes besides.
  double firstForward = 0;
};

struct Span {
  double begin;
  double end;
};

struct RankUsage {
  double busy = 0;
  /// From the start of its first work to the end of its last.
  Span active{};
  /// The most micro-batches at once, counted for each of its stages, between
  /// their forward and the gradients of their weights.
  int64_t mostInFlight = 0;
};

struct Simulation {
  /// Why the schedule is refused. If it is, the rest means nothing.
  std::optional<std::string> error;
  double duration = 0;
  std::map<Work, Span> spans;
  std::vector<RankUsage> ranks;
};

/// `costs` has an entry for each stage. Whether a schedule is refused does not
/// depend on them.
Simulation simulate(const Schedule &schedule,
                    const std::vector<StageCosts> &costs);

/// The same as if every result were at once on all ranks. Messages are ignored.
Simulation simulateWorkAlone(const Schedule &schedule,
                             const std::vector<StageCosts> &costs);

/// Why the schedule is refused, if it is, where a rank can do nothing else
/// while a message is under way. A GPU need not run two of NCCL's kernels at
/// once, and a schedule that passes this ends whatever overlaps.
std::optional<std::string> findFault(const Schedule &schedule);

/// A line for each rank, `width` columns long. Work is a letter (F, B or W, and
/// small on a rank's second stage) and the number of its micro-batch.
std::vector<std::string> drawTimeline(const Schedule &schedule,
                                      const Simulation &simulation, int width);

// The kinds of schedule.

int countStages(ScheduleKind kind, int ranks);

/// The rank of each stage.
std::vector<int> placeStages(ScheduleKind kind, int ranks);

/// Whether weight gradients are work of their own.
bool splitsBackward(ScheduleKind kind);

/// For any positive numbers of ranks and of micro-batches. `costs`, one for
/// each stage, decide only where receives are started: the schedule cannot
/// deadlock if they are wrong. Without `trains` it has forwards alone.
Schedule makeSchedule(ScheduleKind kind, int ranks, int microBatches,
                      const std::vector<StageCosts> &costs, bool trains = true);

} // namespace dsx
