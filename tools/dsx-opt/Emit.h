// The last step of a compile to a program.

#pragma once

#include "mlir/Pass/Pass.h"

namespace dsx {

/// A pass that writes the module's program to `out`, or with `listing` its
/// instructions as text, and leaves the module empty.
std::unique_ptr<mlir::Pass> createEmitPass(llvm::raw_ostream &out, bool listing,
                                           std::string kernelCache);

} // namespace dsx
