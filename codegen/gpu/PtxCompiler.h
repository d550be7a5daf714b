// Compiles GPU kernels to PTX, which needs no GPU.

#pragma once

#include "codegen/kernel/KernelFunction.h"

#include "llvm/Support/Error.h"

namespace dsx {

/// The dialects that GPU kernels need beyond the host's, and their
/// translations.
void registerGpuDialects(mlir::DialectRegistry &registry);

/// One PTX module for `chip`, such as "sm_90", that takes the kernels over.
/// `libdevice` is NVIDIA's library of mathematical functions; if it is empty, a
/// CUDA toolkit is looked for.
llvm::Expected<std::string> compileToPtx(llvm::ArrayRef<Kernel *> kernels,
                                         llvm::StringRef chip,
                                         llvm::StringRef libdevice);

} // namespace dsx
