// Writes a fusion as a vectorised function for the host.

#pragma once

#include "codegen/kernel/KernelFunction.h"
#include "codegen/kernel/LoopNest.h"

namespace dsx {

Kernel buildHostKernel(FusionOp fusion, const LoopNest &nest);

} // namespace dsx
