// Spreads splits from seeds through a function, op by op.
//
// This only chooses. Any choice gives the right result, since partitioning
// moves a tensor wherever its producer and a user disagree.

#pragma once

#include "passes/sharding/Rules.h"

#include <queue>

namespace dsx {

class Propagation {
public:
  Propagation(FuncOp function, bool splitsWeights);

  /// The ops that follow cheaply from the inputs alone. Every rank computes
  /// what it needs of them, so no split has to reach them.
  bool floats(mlir::Operation *op) const { return floating.contains(op); }
  bool isInForward(mlir::Operation *op) const {
    return !backward || op->isBeforeInBlock(backward);
  }

  void seed(mlir::Value value, SplitAttr split);
  void assign(mlir::Operation *op, const OpSharding &sharding);
  /// Spreads the seeds as far as they go.
  void run();
  /// Spreads one seed, and keeps the outcome only if the forward needs no
  /// collective within it and `accepts` one of its ops.
  bool attempt(mlir::Operation *op, size_t port, SplitAttr split,
               llvm::function_ref<bool(mlir::Operation *, const OpSharding &)>
                   accepts = nullptr);

  /// An op without a sharding runs whole on every rank.
  llvm::DenseMap<mlir::Operation *, OpSharding> shardings;
  /// No split enters these.
  llvm::DenseSet<mlir::Operation *> barriers;
  /// Whether an attempt may pass reductions, each of which costs an all-reduce.
  bool allowsSums = false;

private:
  struct Arrival {
    /// Large tensors go first, so that it is the small ones that get moved.
    std::pair<int64_t, int64_t> urgency;
    mlir::Value value;
    SplitAttr split;

    bool operator<(const Arrival &other) const {
      return urgency < other.urgency;
    }
  };

  /// These return whether they met nothing that needs a collective.
  bool advance();
  bool visit(mlir::Operation *op, size_t port, SplitAttr split);
  void joinSlices(SliceOp slice);

  bool splitsWeights;
  mlir::Operation *backward = nullptr;
  llvm::DenseSet<mlir::Operation *> floating;
  /// These make the scales of quantized weights. A split may end at any of
  /// them, since cutting a whole tensor takes no collective.
  llvm::DenseSet<mlir::Operation *> ofScales;
  llvm::DenseMap<mlir::Attribute, GradientOp> gradients;
  std::priority_queue<Arrival> arrivals;
  int64_t seeds = 0;
  // Of the run under way.
  llvm::DenseSet<std::pair<mlir::Value, mlir::Attribute>> seen;
  llvm::SmallVector<mlir::Operation *> assigned;
  /// Slices and concatenations of which only a part's split is known.
  llvm::DenseMap<mlir::Operation *, SplitAttr> open;
};

} // namespace dsx
