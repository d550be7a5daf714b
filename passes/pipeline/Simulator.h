// Plays a schedule through on all ranks, to prove that it ends and to see what
// it costs. As with NCCL, a send lasts until its receive is under way, messages
// carry no names, and a rank's messages go in the order they were started.

#pragma once

#include "passes/pipeline/Schedule.h"

#include <map>

namespace dsx {

/// For one micro-batch. Times are in any one unit.
struct StageCosts {
  double forward = 1;
  double inputGrad = 1;
  double weightGrad = 1;
  /// Of a message that the stage sends.
  double send = 0;
  /// Held from the forward until the gradients of the weights are done.
  int64_t savedBytes = 1;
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
  int64_t peakBytes = 0;
};

struct Simulation {
  /// The share of the step in which a rank has no work, on average.
  double getIdleShare() const;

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

} // namespace dsx
