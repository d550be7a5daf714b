// Lets a GPU kernel run on the host as it is mapped, for tests.

#pragma once

#include "codegen/kernel/KernelFunction.h"

namespace dsx {

/// Makes `kernel` a host kernel whose work items are its blocks. The ops of the
/// gpu dialect become calls that test/gpu/Simulator.cpp answers.
void prepareForSimulation(Kernel &kernel);

} // namespace dsx
