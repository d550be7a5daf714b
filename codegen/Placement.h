// Chooses where each tensor of a function lies, so that little is copied.

#pragma once

#include "codegen/Strided.h"
#include "dialect/Ops.h"
#include "runtime/program/Program.pb.h"

#include <deque>

namespace dsx {

/// A piece of memory: the caller's if it has a role, otherwise the arena's.
struct Storage {
  /// What it holds, in row-major order.
  TensorType type;
  std::optional<proto::Binding::Role> role = std::nullopt;
  int64_t index = 0;
  /// Where it starts in its binding, in bytes. Only the activation buffer has
  /// several.
  Size offset = 0;
  /// The elements, if they are known now.
  mlir::Attribute literal = nullptr;
  /// Some op overwrites a value in it with another.
  bool reused = false;
  /// It lies off the device, and instructions work on copies in the arena.
  bool offloaded = false;
  /// Whether it then holds anything at the start, and under which condition.
  bool filled = true;
  std::optional<int32_t> filledWhen = std::nullopt;
};

using BucketNumbers = llvm::StringMap<int32_t>;

/// Walks a function from its end. An op that wants an operand in a certain
/// place (an output, a slot of a bucket or of a concatenation, its own result)
/// offers that place to the op that computes the operand.
class Placement {
public:
  Placement(FuncOp function, mlir::SymbolTable &symbols,
            const BucketNumbers &bucketNumbers, bool onHost);

  /// The view that the op defining `value` is to write it to.
  Strided getDestination(mlir::Value value) const {
    return destinations.at(value);
  }

  /// Where each operand of a dsx.concat or a dsx.pack goes.
  llvm::SmallVector<Strided> getSlots(mlir::Operation *op) const;

  /// Whether a dsx.pack lies in its bucket's gradients, and so has to add to
  /// any that are there.
  bool accumulatesInPlace(PackOp pack) const { return inPlace.contains(pack); }
  /// The bucket in whose gradients `op` is the first to write a member of such
  /// a pack.
  std::optional<int32_t> findAccumulatedBucket(mlir::Operation *op) const;

  bool isOnHost() const { return onHost; }

  /// The dsx.accumulate that a reduce-scatter does as it sums, or null.
  AccumulateOp findAccumulation(ReduceScatterOp op) const;

  /// Whether a gather or reduce-scatter with this split moves the rows of a
  /// tensor where they lie.
  bool movesRows(SplitAttr split, TensorType type) const;

  /// With room for the most that a bounded size can be.
  Strided allocate(TensorType type);
  Strided add(Storage storage);
  /// The whole of one of the caller's tensors.
  Strided bind(proto::Binding::Role role, int64_t index, TensorType type);
  /// Where the running sum of a dsx.accumulated or a dsx.accumulate_local lies.
  Strided bindAccumulated(mlir::Operation *op);

  std::deque<Storage> storages;

private:
  void visit(mlir::Operation *op);
  void offer(mlir::Value value, const Strided &view);
  /// Offers a place that another value will then overwrite.
  void lend(mlir::Value value, const Strided &view);

  void visitAccumulate(AccumulateOp op);
  void visitPack(PackOp pack);
  void visitWait(WaitOp wait);
  void visitAttention(mlir::Operation *op);

  mlir::SymbolTable &symbols;
  const BucketNumbers &bucketNumbers;
  bool onHost;
  /// The indices of the module's bounded sizes.
  llvm::SmallVector<int64_t> bounded;
  llvm::DenseMap<mlir::Value, Strided> destinations;
  llvm::DenseSet<mlir::Operation *> inPlace;
  llvm::DenseMap<mlir::Operation *, int32_t> firstWriters;
  llvm::DenseMap<std::pair<int, int64_t>, size_t> bound;
  llvm::DenseMap<uint64_t, llvm::SmallVector<mlir::Value, 1>> inputs, carried;
};

/// A dense tensor as the rows, the granules of one row, and their elements, for
/// a split of one segment.
Strided viewAsRows(const Strided &whole, SplitAttr split);
/// The rank's own granules of that view.
Strided viewOwnRows(const Strided &whole, SplitAttr split);

/// The tensor that a value is, or that a token will yield.
TensorType payloadOf(mlir::Value value);

} // namespace dsx
