// Turns a fused module into a program.

#pragma once

#include "runtime/program/Program.pb.h"

#include "mlir/IR/BuiltinOps.h"

namespace dsx {

/// Compiled kernels are kept in `kernelCache`, unless that is empty.
llvm::FailureOr<proto::Program> writeProgram(mlir::ModuleOp module,
                                             llvm::StringRef kernelCache);

} // namespace dsx
