// The back end for NVIDIA's GPUs. It queues work on PyTorch's current stream,
// and never waits for it.

#pragma once

#include "runtime/cuda/Gpu.h"
#include "runtime/executor/Backend.h"

namespace dsx {

/// `program` must outlive the back end.
std::unique_ptr<Backend> makeCudaBackend(const proto::Program &program,
                                         std::shared_ptr<Gpu> gpu);

} // namespace dsx
