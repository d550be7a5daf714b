// Writes a fusion as a vectorised function for the host.

#pragma once

#include "codegen/Strided.h"
#include "dialect/Ops.h"

namespace dsx {

/// How to launch a kernel; see Launch in Program.proto.
struct KernelCall {
  std::string symbol;
  llvm::SmallVector<Size> scalars;
  Size work, itemSize;
};

/// Fills the empty `module` with one function, named `kernel`, in the scf,
/// vector, arith and math dialects on LLVM pointers. Sizes that are not
/// constant become scalars, so equal fusions give equal functions.
KernelCall buildHostKernel(mlir::ModuleOp module, FusionOp fusion,
                           llvm::ArrayRef<Strided> inputs,
                           llvm::ArrayRef<Strided> outputs);

} // namespace dsx
