// Rewrites a function so that each op works on pieces, as a propagation chose.

#pragma once

#include "passes/split/Pieces.h"
#include "passes/split/Propagation.h"

namespace dsx {

/// A subclass says where the pieces are, and how a tensor gets from one placing
/// to another.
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

  /// The placings differ.
  virtual Parts convert(const Parts &parts, Placing from, Placing to) = 0;
  /// Sees each new value that stands for one of the function's.
  virtual void note(mlir::Value value, Placing placing) {}
  /// Writes an op that does not float.
  virtual void rewrite(mlir::Operation *op);

  void rewriteAs(mlir::Operation *op, const Way &way);
  /// An old value as `wanted`, computed or converted here if need be.
  Parts get(mlir::Value value, Placing wanted);
  /// How an old value lies before it is converted.
  Placing findHome(mlir::Value value) const;
  void define(mlir::Value value, Placing placing, const Parts &parts);

  FuncOp function;
  const Propagation &plan;
  llvm::SmallVector<Size, 2> places;
  Builder builder;

private:
  bool isComputedOnDemand(mlir::Operation *op) const;
  /// The parts of each result.
  llvm::SmallVector<Parts> compute(mlir::Operation *op, const Way &way);
  Parts derive(mlir::OpResult value, Placing wanted);
  Way chooseWay(mlir::Operation *op) const;

  llvm::DenseMap<mlir::Value, Placing> homes;
  llvm::DenseMap<mlir::Value, llvm::SmallVector<std::pair<Placing, Parts>, 1>>
      known;
};

/// The way in which all of an op's ports are whole.
Way makeWholeWay(mlir::Operation *op);

/// Whether no data moves for the op: it is a view that passes any split on.
inline bool rearranges(mlir::Operation *op) {
  return llvm::isa<ReshapeOp, TransposeOp, BroadcastOp>(op);
}

} // namespace dsx
