// The last step of a compile to a program.

#pragma once

#include "codegen/CodegenOptions.h"
#include "passes/Pipeline.h"

#include "mlir/Pass/Pass.h"

namespace dsx {

/// The first two are IR, and the others need codegen.
enum class Output : uint8_t { Ir, Fused, Listing, Report, Ptx, Program };

/// A pass that writes the module's program to `out`, whole or as the text that
/// `output` names, and leaves the module empty.
std::unique_ptr<mlir::Pass>
createEmitPass(llvm::raw_ostream &out, Output output, CodegenOptions options);

/// Lays a module out as a program for `target`, without its kernels.
Measure makeMeasure(const Target &target);

} // namespace dsx
