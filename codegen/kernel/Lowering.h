// The steps from a kernel's MLIR to its code that all targets share.

#pragma once

#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/Support/CodeGen.h"
#include "llvm/Support/Error.h"

namespace llvm {
class LLVMContext;
class Module;
class TargetMachine;
} // namespace llvm

namespace mlir {
class DialectRegistry;
class LLVMTypeConverter;
class ModuleOp;
class RewritePatternSet;
} // namespace mlir

namespace dsx {

/// The dialects that all kernels are written in, and their translations.
void registerKernelDialects(mlir::DialectRegistry &registry);

using AddPatterns = llvm::function_ref<void(const mlir::LLVMTypeConverter &,
                                            mlir::RewritePatternSet &)>;

/// Lowers `module` in place, with the target's own patterns if it has any, and
/// translates it.
llvm::Expected<std::unique_ptr<llvm::Module>>
lowerToLlvm(mlir::ModuleOp module, llvm::LLVMContext &context,
            llvm::TargetMachine &machine, AddPatterns addPatterns = nullptr);

/// `passes` is a pipeline as LLVM's `opt` takes it.
llvm::Expected<std::string> optimizeAndEmit(llvm::Module &module,
                                            llvm::TargetMachine &machine,
                                            llvm::StringRef passes,
                                            llvm::CodeGenFileType type);

} // namespace dsx
