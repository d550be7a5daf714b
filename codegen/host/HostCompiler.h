// Compiles kernels to machine code for the processor at hand.

#pragma once

#include "llvm/Support/Error.h"

#include <string>
#include <vector>

namespace mlir {
class ModuleOp;
} // namespace mlir

namespace dsx {

/// The features that compiled code may use, sorted.
std::vector<std::string> getHostFeatures();

/// Equal on two machines only if they compile a kernel to the same code.
std::string getHostId();

/// Lowers `module` in place and returns an object file. Several threads may
/// compile at once.
llvm::Expected<std::string> compileForHost(mlir::ModuleOp module);

} // namespace dsx
