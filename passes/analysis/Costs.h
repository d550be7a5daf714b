// About how long ops and messages take. Choices rest on their ratios alone.

#pragma once

#include "dialect/Ops.h"
#include "passes/analysis/Rates.h"

namespace dsx {

/// Whether the op is a product, a lookup or a call of libtorch, as opposed to
/// the arithmetic that fuses around those.
bool isHeavy(mlir::Operation *op);

/// Times are in nanoseconds.
class CostModel {
public:
  /// `hints` are typical values of the symbols.
  CostModel(bool onGpu, llvm::ArrayRef<int64_t> hints);

  /// Collectives count as nothing, since they overlap.
  int64_t getTime(mlir::Operation *op) const;
  /// Of passing `tensor` to another rank.
  int64_t getSendTime(mlir::Value tensor) const;
  /// The part of that which even an empty tensor takes.
  int64_t getSendOverhead() const { return std::llround(machine.sendOverhead); }

private:
  struct Machine {
    Rates rates;
    double linkBytes, sendOverhead;
  };

  double countElements(mlir::Value tensor) const;
  double countFlops(mlir::Operation *op) const;

  Machine machine;
  llvm::SmallVector<int64_t> hints;
};

} // namespace dsx
