// Follows weights and cotangents through all the functions of a module.

#pragma once

#include "dialect/Ops.h"

namespace dsx {

/// What comes from several is the greatest of theirs.
enum class Content : uint8_t {
  /// Integers, and what follows from the inputs alone.
  Given,
  /// What depends on weights.
  Activation,
  /// What depends on a cotangent.
  Gradient
};

class Contents {
public:
  explicit Contents(mlir::ModuleOp module);

  Content of(mlir::Value value) const { return contents.lookup(value); }

private:
  /// Returns whether it has learnt more of a saved value or a message.
  bool visit(mlir::Operation *op);

  llvm::DenseMap<mlir::Value, Content> contents;
  /// Saved values by stage and index, and messages by -1 and index.
  llvm::DenseMap<std::pair<int64_t, mlir::Attribute>, Content> ports;
};

} // namespace dsx
