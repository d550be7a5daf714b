// The last step of a compile to a program.

#pragma once

#include "codegen/CodegenOptions.h"

#include "mlir/Pass/Pass.h"

namespace dsx {

/// The first two are IR, the last is the planner's, and the others need
/// codegen.
enum class Output : uint8_t { Ir, Fused, Listing, Report, Ptx, Program, Plan };

/// A pass that writes the module's program to `out`, whole or as the text that
/// `output` names, and leaves the module empty. A report is for the sizes
/// `hints`.
std::unique_ptr<mlir::Pass> createEmitPass(llvm::raw_ostream &out,
                                           Output output,
                                           CodegenOptions options,
                                           llvm::ArrayRef<int64_t> hints);

} // namespace dsx
