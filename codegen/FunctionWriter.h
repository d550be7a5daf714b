// Turns a fused function into a list of instructions on buffers.

#pragma once

#include "codegen/Placement.h"
#include "codegen/Tables.h"

namespace dsx {

class KernelLibrary;

/// What a forward leaves for its backward.
struct Frame {
  struct Saved {
    Storage storage;
    /// Its buffer is the forward's; the backward gives it one of its own.
    Strided view;
  };
  std::map<uint64_t, Saved> saved;
  Size bytes = 0;
};

/// What the functions of one program share.
struct ProgramParts {
  mlir::SymbolTable symbols;
  SizeTable sizes;
  KernelLibrary &kernels;
  llvm::StringMap<int32_t> bucketNumbers;
  Frame frame;
};

/// A forward must be written before its backward.
mlir::LogicalResult writeFunction(FuncOp source, ProgramParts &parts,
                                  proto::Function &function);

} // namespace dsx
