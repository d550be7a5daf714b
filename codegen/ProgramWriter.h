// Turns a fused module into a program.

#pragma once

#include "codegen/CodegenOptions.h"
#include "runtime/program/Program.pb.h"

#include "mlir/IR/BuiltinOps.h"

namespace dsx {

/// The context must have the dialects of the target's kernels loaded.
llvm::FailureOr<proto::Program> writeProgram(mlir::ModuleOp module,
                                             const CodegenOptions &options);

} // namespace dsx
