// Makes each kind of schedule.

#pragma once

#include "passes/pipeline/Simulator.h"

namespace dsx {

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
