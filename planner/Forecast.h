// Predicts a whole step of a compiled program: its micro-batches, the reduction
// of its gradients, and an update by AdamW with clipping.

#pragma once

#include "options/ScheduleKind.h"
#include "planner/FunctionTime.h"
#include "runtime/program/MemoryUsage.h"

namespace dsx {

struct Forecast {
  struct Call {
    /// An index into `functions`.
    size_t function;
    int microBatch;
    double begin, end;
    /// The activation buffers that the rank holds during it.
    int64_t saved = 0;
  };

  /// The ranks at one place of the pipeline, or all ranks.
  struct Place {
    std::vector<Call> calls;
    /// Its times add up to the step's.
    TimeBreakdown spent;
    MemoryUsage memory;
  };

  const Place &findBusiest() const;
  const MemoryUsage &findPeak() const;

  double seconds = 0;
  /// When the update starts, on all ranks.
  double updateBegin = 0;
  /// Each under the facts that it is called with. They refer to the program.
  std::vector<FunctionTime> functions;
  std::vector<Place> places;
};

/// The update of state whose master weights take `bytes` on a rank.
double timeUpdate(const Cluster &cluster, double bytes, bool offloaded);

/// A pipeline's program must have been compiled for `schedule` and this many
/// micro-batches.
Forecast forecastStep(const proto::Program &program,
                      std::span<const int64_t> symbols, const Cluster &cluster,
                      int microBatches, ScheduleKind schedule);

} // namespace dsx
