// About how long ops and messages take. Choices rest on their ratios alone.

#pragma once

#include "dialect/Ops.h"

namespace dsx {

namespace proto {
class Rates;
} // namespace proto

/// Whether the op is a matmul, a lookup or a call of libtorch, as opposed to
/// the arithmetic that fuses around those.
bool isHeavy(mlir::Operation *op);

/// Times are in nanoseconds.
class CostModel {
public:
  /// `rates` is the text of a proto::Rates, and `hints` are typical values of
  /// the symbols.
  CostModel(const std::string &rates, llvm::ArrayRef<int64_t> hints);

  /// Collectives count as nothing, since they overlap.
  int64_t getTime(mlir::Operation *op) const;
  /// Of passing `tensor` to another rank.
  int64_t getSendTime(mlir::Value tensor) const;
  /// The part of that which even an empty tensor takes.
  int64_t getSendOverhead() const;

private:
  double countFlops(mlir::Operation *op) const;

  std::shared_ptr<proto::Rates> rates;
  llvm::SmallVector<int64_t> hints;
};

} // namespace dsx
