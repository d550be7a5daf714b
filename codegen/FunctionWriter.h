// Turns a fused function into a list of instructions on buffers.

#pragma once

#include "codegen/Placement.h"
#include "codegen/Tables.h"

namespace dsx {

class KernelLibrary;

/// What a function leaves for a later one of its stage.
struct ActivationBuffers {
  struct Saved {
    Storage storage;
    /// Its buffer is the forward's; the backward gives it one of its own.
    Strided view;
  };
  /// By stage and index.
  std::map<std::pair<int64_t, uint64_t>, Saved> saved;
  /// By the index of the activation buffer's binding.
  std::map<int64_t, Size> bytes;
};

/// What the functions of one program share.
struct ProgramParts {
  mlir::SymbolTable symbols;
  const proto::Interface &interface;
  SizeTable sizes;
  KernelLibrary &kernels;
  bool onHost;
  BucketNumbers bucketNumbers;
  /// The index in Interface.mesh of each set of places along `pp`.
  std::map<llvm::SmallVector<int64_t>, int32_t> groups;
  ActivationBuffers activationBuffers;
};

/// A forward must be written before its backward.
mlir::LogicalResult writeFunction(FuncOp source, ProgramParts &parts,
                                  proto::Function &function);

} // namespace dsx
