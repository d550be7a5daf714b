// The ops of a step that need not run on all tokens, and their copies for some.

#pragma once

#include "dialect/Builder.h"
#include "passes/sharding/Rules.h"

#include "llvm/ADT/MapVector.h"

namespace dsx {

/// Where a tensor has the tokens of a batch: a split for the batch's rows,
/// unless there is just one, and a split for the positions in a row.
using TokenDims = llvm::SmallVector<TensorSharding, 2>;

/// Given a loss, the tokens that it has no label for may be dropped. An op
/// joins the region if it treats all tokens alike and apart, and if what it
/// gives for a dropped token is zero, or is used only within the region.
class TokenRegion {
public:
  /// Says whether the region may grow through a value that has tokens.
  using Follows = llvm::function_ref<bool(mlir::Value)>;
  /// Says whether the tokens that are kept see no dropped one in this
  /// attention.
  using Hides = llvm::function_ref<bool(mlir::Operation *)>;

  /// `counts` are the rows, if not 1, and the positions that `loss` has.
  TokenRegion(CrossEntropyOp loss, llvm::ArrayRef<Size> counts, Follows follows,
              Hides hides);

  /// In the function's order. It is empty if the loss itself has to stay.
  llvm::ArrayRef<mlir::Operation *> getOps() const { return ops; }
  bool contains(mlir::Operation *op) const { return ports.contains(op); }
  /// Whether `value` has tokens, and is made on one side of the region's edge
  /// and used on the other.
  bool crosses(mlir::Value value) const;
  /// Whether one of its ops needs another's sum over all tokens.
  bool readsOwnSum() const;

  /// What the copies so far have given of the results that leave the region.
  using Sums = llvm::MapVector<mlir::Value, mlir::Value>;

  /// Copies of the region's ops for the tokens that `indices` lists.
  class Copy {
  public:
    Copy(const TokenRegion &region, mlir::Value indices)
        : region(region), indices(indices) {}

    /// Its operands within the region must have been copied.
    void add(Builder &builder, mlir::Operation *op);
    /// Adds `op`, and to `sums` the wholes of its results that are used outside
    /// the region.
    void add(Builder &builder, mlir::Operation *op, Sums &sums);

  private:
    /// The whole of `result`, added to `sum` if that is not null.
    mlir::Value finish(Builder &builder, mlir::OpResult result,
                       mlir::Value sum);
    mlir::Value enter(Builder &builder, mlir::Value value,
                      const TokenDims &dims);
    Shape findShape(mlir::Value value, const TokenDims &dims) const;

    const TokenRegion &region;
    mlir::Value indices;
    llvm::DenseMap<mlir::Value, mlir::Value> made;
    llvm::DenseMap<std::tuple<mlir::Value, SplitAttr, SplitAttr>, mlir::Value>
        entered;
  };

private:
  using Ports = llvm::SmallVector<TokenDims>;

  std::optional<Ports> findPorts(mlir::Operation *op, size_t port,
                                 const TokenDims &dims, Hides hides) const;
  void spread(Follows follows, Hides hides);
  bool needsLabel(mlir::Value condition) const;
  bool isMask(mlir::Value value) const;
  bool givesZeros(mlir::Operation *op, mlir::OpResult result) const;
  bool canLeave(mlir::OpResult result) const;
  void shrink();

  CrossEntropyOp loss;
  Shape counts;
  llvm::SmallVector<mlir::Operation *> ops;
  llvm::DenseMap<mlir::Operation *, Ports> ports;
  llvm::MapVector<mlir::Value, TokenDims> tokens;
  /// Values that are zero for dropped tokens, and sums that those add nothing
  /// to.
  llvm::DenseSet<mlir::Value> zeros;
  /// Values in the order of their experts, and what says that order.
  llvm::DenseSet<mlir::Value> sorted;
};

/// The rows, if not 1, and the positions that the targets of `loss` were
/// flattened from.
Shape findTokenCounts(CrossEntropyOp loss);

/// Whether each target of `loss` is a label, as `i1[n]`.
mlir::Value buildIsLabelled(Builder &builder, CrossEntropyOp loss);

/// The indices at which `kept`, an `i1[n]`, holds. Their number is measured.
mlir::Value buildIndices(Builder &builder, mlir::Value kept);

/// Moves the op of `value`, and all that it needs, as far up as they can go.
/// Returns false, and moves nothing, unless it follows from inputs alone.
bool hoistFromInputs(mlir::Value value);

} // namespace dsx
