// The shardings that each op allows.

#pragma once

#include "dialect/Ops.h"

namespace dsx {

/// How a tensor lies along the axis at hand; by default it is whole.
struct TensorSharding {
  SplitAttr split = nullptr;
  bool partial = false;

  static TensorSharding ofSum() { return {nullptr, true}; }
  bool isWhole() const { return !split && !partial; }
  friend bool operator==(const TensorSharding &,
                         const TensorSharding &) = default;
};

/// How each port of an op lies, if every rank runs the op on what it has. The
/// ports are the operands and then the results.
struct OpSharding {
  /// For attention whose queries and keys stay split by sequence.
  enum class Spread : uint8_t { None, Ulysses, Ring };

  llvm::SmallVector<TensorSharding> ports;
  Spread spread = Spread::None;

  TensorSharding ofResult(mlir::OpResult result) const {
    return ports[result.getOwner()->getNumOperands() +
                 result.getResultNumber()];
  }
};

mlir::Value getPort(mlir::Operation *op, size_t port);

/// The sharding of `op` in which `port` lies as `split`, if there is one.
std::optional<OpSharding> findOpSharding(mlir::Operation *op, size_t port,
                                         SplitAttr split);

/// Whether the op gives terms of its result from terms of the operands for
/// which `isTerm` holds, and whole other operands.
bool keepsTerms(mlir::Operation *op,
                llvm::function_ref<bool(mlir::Value)> isTerm);

/// The segments of `split` with its repeats written out; none if they are many.
llvm::SmallVector<Segment> unrollSegments(SplitAttr split);

} // namespace dsx
