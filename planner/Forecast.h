// Predicts a whole step of a compiled program: its micro-batches, the reduction
// of its gradients, and an update with clipping.

#pragma once

#include "options/ScheduleKind.h"
#include "planner/Cluster.h"
#include "runtime/program/Facts.h"
#include "runtime/program/MemoryUsage.h"

#include <map>

namespace dsx {

/// Where a rank's time goes, in seconds.
struct TimeBreakdown {
  void add(const TimeBreakdown &other);

  double matmuls = 0, fp8Matmuls = 0, attention = 0;
  /// All other instructions.
  double kernels = 0;
  /// Lost to communication beside it, and then waiting for that to end.
  double sharing = 0, waiting = 0;
  double update = 0;
  /// Waiting for the other stages of a pipeline.
  double idle = 0;
  /// The bytes that it sends, by the name of the mesh axis.
  std::map<std::string, double> traffic;
};

struct FunctionTime {
  /// The time of one instruction, from the start of the function.
  struct Event {
    int instruction;
    double begin, end;
  };

  const proto::Function *function = nullptr;
  double seconds = 0;
  TimeBreakdown spent;
  /// On the compute stream, where they leave no gaps, and on the links.
  std::vector<Event> work, transfers;
};

/// Plays one function of a program through on one rank of a cluster.
FunctionTime timeFunction(const SizedProgram &sized,
                          const proto::Function &function,
                          const Cluster &cluster, Facts facts);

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

/// The pass over a rank's master `weights` and `moments`, given in bytes.
double timeUpdate(const Cluster &cluster, double weights, double moments,
                  bool offloaded);

/// A pipeline's program must have been compiled for `schedule` and this many
/// micro-batches.
Forecast forecastStep(const proto::Program &program,
                      std::span<const int64_t> symbols, const Cluster &cluster,
                      int microBatches, ScheduleKind schedule);

} // namespace dsx
