// Rewrites a function so that each op works on pieces, as a propagation chose.

#pragma once

#include "passes/sharding/Pieces.h"
#include "passes/sharding/Propagation.h"

namespace dsx {

/// A subclass says where the pieces are, and how a tensor gets from one
/// placement to another.
class Partition {
public:
  virtual ~Partition() = default;

  void run();

protected:
  /// A whole tensor, or else one piece or term for each of `places`.
  using Parts = llvm::SmallVector<mlir::Value, 2>;

  Partition(FuncOp function, const Propagation &plan,
            llvm::ArrayRef<Size> places)
      : function(function), plan(plan), places(places), builder(function) {}

  /// The shardings differ.
  virtual Parts convert(const Parts &parts, TensorSharding from,
                        TensorSharding to) = 0;
  /// Sees each new value that stands for one of the function's.
  virtual void note(mlir::Value value, TensorSharding placement) {}
  /// Writes an op that does not float.
  virtual void rewrite(mlir::Operation *op);

  void rewriteAs(mlir::Operation *op, const OpSharding &sharding);
  /// An old value as `wanted`, computed or converted here if need be.
  Parts get(mlir::Value value, TensorSharding wanted);
  /// How an old value lies before it is converted.
  TensorSharding findHome(mlir::Value value) const;
  void define(mlir::Value value, TensorSharding placement, const Parts &parts);

  FuncOp function;
  const Propagation &plan;
  llvm::SmallVector<Size, 2> places;
  Builder builder;

private:
  bool isComputedOnDemand(mlir::Operation *op) const;
  /// The parts of each result.
  llvm::SmallVector<Parts> compute(mlir::Operation *op,
                                   const OpSharding &sharding);
  Parts derive(mlir::OpResult value, TensorSharding wanted);
  OpSharding chooseOpSharding(mlir::Operation *op) const;

  llvm::DenseMap<mlir::Value, TensorSharding> homes;
  llvm::DenseMap<mlir::Value,
                 llvm::SmallVector<std::pair<TensorSharding, Parts>, 1>>
      known;
};

/// The sharding in which all of an op's ports are whole.
OpSharding makeWholeOpSharding(mlir::Operation *op);

/// Whether no data moves for the op: it is a view that passes any split on.
inline bool rearranges(mlir::Operation *op) {
  return llvm::isa<ReshapeOp, TransposeOp, BroadcastOp>(op);
}

} // namespace dsx
