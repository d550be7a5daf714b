// The back end for the host's processor.

#pragma once

#include "runtime/executor/Backend.h"

namespace dsx {

/// `program` must outlive the back end.
std::unique_ptr<Backend> makeCpuBackend(const proto::Program &program);

} // namespace dsx
