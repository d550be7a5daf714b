// Between the ops that describe a pipeline and the schedules that are
// simulated.

#pragma once

#include "dialect/Ops.h"
#include "passes/pipeline/Schedule.h"

namespace dsx {

/// Nothing, after an error, unless the pipeline's stages are its schedule's.
std::optional<ScheduleKind> getScheduleKind(PipelineOp pipeline);

/// `asked`, or if that is 0 enough to fill the pipeline twice.
int chooseMicroBatches(PipelineOp pipeline, int64_t asked);

/// The `steps` of a dsx.schedule.
std::string printSteps(llvm::ArrayRef<Step> steps);

/// The schedule that the module's dsx.schedule ops hold.
Schedule readSchedule(PipelineOp pipeline, ScheduleKind kind);

} // namespace dsx
