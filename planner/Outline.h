// Programs without their kernels, which are quick to make and can be measured.

#pragma once

#include "passes/Pipeline.h"
#include "runtime/program/Program.pb.h"
#include "runtime/program/Target.h"

namespace dsx {

/// Lays a module out as a program for `target`.
Measure makeMeasure(const Target &target);

/// Takes `module` through the remaining phases under checked `options`, and
/// lays it out.
llvm::FailureOr<proto::Program> compileOutline(mlir::ModuleOp module,
                                               const proto::Options &options,
                                               const std::string &dumpDir);

/// `hints`, with a typical value for each further symbol of `program`.
std::vector<int64_t> completeSymbols(const proto::Program &program,
                                     llvm::ArrayRef<int64_t> hints);

} // namespace dsx
