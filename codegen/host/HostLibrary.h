// The distinct kernels of a program, linked into one shared object.

#pragma once

#include "codegen/host/HostKernel.h"

#include "mlir/IR/OwningOpRef.h"
#include "llvm/Support/Error.h"

#include <map>

namespace dsx {

class HostLibrary {
public:
  /// Adds the kernel for `fusion`, unless an equal one is there. The context
  /// must have the dialects of registerKernelDialects loaded.
  KernelCall add(FusionOp fusion, llvm::ArrayRef<Strided> inputs,
                 llvm::ArrayRef<Strided> outputs);

  /// Compiles the kernels that `cacheDir` lacks and returns the shared object,
  /// or nothing if there are no kernels. An empty `cacheDir` keeps nothing.
  llvm::Expected<std::string> link(llvm::StringRef cacheDir);

private:
  /// By symbol, which is a hash of the kernel's text.
  std::map<std::string, mlir::OwningOpRef<mlir::ModuleOp>> kernels;
};

} // namespace dsx
