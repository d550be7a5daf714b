// Maps fusions onto a GPU's blocks and threads, and compiles them to PTX, which
// needs no GPU. Tests can also run them on the host as they are mapped.

#pragma once

#include "codegen/kernel/KernelFunction.h"
#include "codegen/kernel/LoopNest.h"

#include "llvm/Support/Error.h"

namespace dsx {

/// One kernel, or two that run in turn and share their scratch memory.
std::vector<Kernel> buildGpuKernels(FusionOp fusion, const LoopNest &nest);

/// The dialects that GPU kernels need beyond the host's, and their
/// translations.
void registerGpuDialects(mlir::DialectRegistry &registry);

/// One PTX module for `chip`, such as "sm_90", that takes the kernels over.
/// `libdevice` is NVIDIA's library of mathematical functions; if it is empty, a
/// CUDA toolkit is looked for.
llvm::Expected<std::string> compileToPtx(llvm::ArrayRef<Kernel *> kernels,
                                         llvm::StringRef chip,
                                         llvm::StringRef libdevice);

/// Makes `kernel` a host kernel whose work items are its blocks. The ops of the
/// gpu dialect become calls that test/gpu/Simulator.cpp answers.
void prepareForSimulation(Kernel &kernel);

} // namespace dsx
