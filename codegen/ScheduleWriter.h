// Turns the schedules of a pipeline into calls of functions and their messages.

#pragma once

#include "dialect/Ops.h"
#include "runtime/program/Program.pb.h"

namespace dsx {

void writeSchedules(PipelineOp pipeline, proto::Interface &interface);

} // namespace dsx
