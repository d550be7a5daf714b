// Follows gradients through a module: which values they reach, and which terms
// they are the sum of.

#pragma once

#include "dialect/Ops.h"

namespace dsx {

/// Treats `absent` values as gradients that never arrive. As in autograd, an op
/// that gets only such gradients does not run, and one that also gets a real
/// one sees zeros. Each absent value must be the only result of its op, and
/// that op is erased.
void dropAbsentGradients(FuncOp function, llvm::DenseSet<mlir::Value> absent);

/// What comes from several is the greatest of theirs.
enum class Content : uint8_t {
  /// Integers, and what follows from the inputs alone.
  Given,
  /// What depends on weights.
  Activation,
  /// What depends on a cotangent.
  Gradient
};

/// Follows weights and cotangents through all the functions of a module.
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

/// Whether `value` serves only as a term of the gradients of weights.
bool isWeightGradient(mlir::Value value);

struct SumTerm {
  mlir::Value value;
  /// Nothing but the sum used it.
  bool exclusive;
};

/// The terms of the value of `use`, in the order they are computed. Additions
/// that nothing else needs are undone, also those within a matmul or an
/// embedding gradient, and `use` is left with just one of the terms.
llvm::SmallVector<SumTerm> takeTerms(mlir::OpOperand &use);

} // namespace dsx
