// Links host kernels into one shared object.

#pragma once

#include "codegen/kernel/KernelFunction.h"

#include "llvm/Support/Error.h"

namespace dsx {

/// Compiles the kernels that `cacheDir` lacks and returns the shared object. An
/// empty `cacheDir` keeps nothing.
llvm::Expected<std::string> linkForHost(llvm::ArrayRef<Kernel *> kernels,
                                        llvm::StringRef cacheDir);

} // namespace dsx
