// The options that an IR dump carries, so that a compile can go on from it.

#pragma once

#include "runtime/program/Options.pb.h"

#include "mlir/IR/BuiltinOps.h"

namespace dsx {

/// Those that shape the IR and are not at their default.
mlir::DictionaryAttr recordOptions(const proto::Options &options,
                                   mlir::MLIRContext *context);

/// Takes over a dump's options, unless others were given. Those may differ only
/// while none of the `done` phases has acted on them.
mlir::LogicalResult resumeOptions(mlir::ModuleOp module,
                                  llvm::ArrayRef<llvm::StringRef> done,
                                  proto::Options &options);

} // namespace dsx
