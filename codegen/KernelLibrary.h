// The distinct kernels of a program, for its target.

#pragma once

#include "codegen/ProgramWriter.h"
#include "codegen/Strided.h"
#include "codegen/kernel/KernelFunction.h"
#include "runtime/program/Program.pb.h"

#include "llvm/Support/Error.h"

#include <map>

namespace dsx {

class KernelLibrary {
public:
  explicit KernelLibrary(const CodegenOptions &options) : options(options) {}

  /// The launches that compute `fusion`, in order. Their kernels are added
  /// unless equal ones are there.
  llvm::SmallVector<KernelCall, 2> add(FusionOp fusion,
                                       llvm::ArrayRef<Strided> inputs,
                                       llvm::ArrayRef<Strided> outputs);

  /// Compiles the kernels, and gives `program` their code and what it needs.
  llvm::Error compileInto(proto::Program &program);

private:
  const CodegenOptions &options;
  /// By symbol, which is a hash of the kernel's text.
  std::map<std::string, Kernel> kernels;
};

} // namespace dsx
