// Writes fusions as vectorised functions, compiles them for the processor at
// hand, and links them into one shared object.

#pragma once

#include "codegen/kernel/KernelFunction.h"
#include "codegen/kernel/LoopNest.h"

#include "llvm/Support/Error.h"

#include <string>
#include <vector>

namespace dsx {

Kernel buildHostKernel(FusionOp fusion, const LoopNest &nest);

/// The features that compiled code may use, sorted.
std::vector<std::string> getHostFeatures();

/// Equal on two machines only if they compile a kernel to the same code.
std::string getHostId();

/// Compiles the kernels that `cacheDir` lacks and returns the shared object. An
/// empty `cacheDir` keeps nothing.
llvm::Expected<std::string> linkForHost(llvm::ArrayRef<Kernel *> kernels,
                                        llvm::StringRef cacheDir);

} // namespace dsx
