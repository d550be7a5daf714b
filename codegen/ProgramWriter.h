// Turns a fused module into a program.

#pragma once

#include "runtime/program/Program.pb.h"
#include "runtime/program/Target.h"

#include "mlir/IR/BuiltinOps.h"

#include <string>

namespace dsx {

struct CodegenOptions {
  Target target;
  /// Where compiled host kernels are kept, if anywhere.
  std::string kernelCache;
  /// NVIDIA's libdevice.10.bc, if not that of the CUDA toolkit.
  std::string libdevice;
  /// Leave the kernels out: the program is only to be measured.
  bool outline = false;
};

/// The context must have the dialects of the target's kernels loaded.
llvm::FailureOr<proto::Program> writeProgram(mlir::ModuleOp module,
                                             const CodegenOptions &options);

} // namespace dsx
