// Maps a fusion onto a GPU's blocks and threads.

#pragma once

#include "codegen/kernel/KernelFunction.h"
#include "codegen/kernel/LoopNest.h"

namespace dsx {

/// One kernel, or two that run in turn and share their scratch memory.
std::vector<Kernel> buildGpuKernels(FusionOp fusion, const LoopNest &nest);

} // namespace dsx
