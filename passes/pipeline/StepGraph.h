// A joint step as the cut into stages sees it, and the placement of its ops.
//
// Some ops float: each stage that needs one computes it for itself. These are
// views, cheap ops on weights alone, what is quicker to compute from the inputs
// than to send, and the ops of a backward that no gradient reaches. All others
// are placed in one stage.

#pragma once

#include "passes/analysis/Costs.h"

#include "llvm/ADT/SetVector.h"

namespace dsx {

class StepGraph {
public:
  StepGraph(FuncOp step, const CostModel &costs);

  bool floats(mlir::Operation *op) const { return !needs.contains(op); }
  bool isInBackward(mlir::Operation *op) const {
    return firstOfBackward && !op->isBeforeInBlock(firstOfBackward);
  }
  /// Whether it depends on a cotangent.
  bool isGradient(mlir::Value value) const { return gradients.contains(value); }
  /// Whether a gradient will be computed for it, as far as the forward shows.
  bool isTrained(mlir::Value value) const { return trained.contains(value); }

  /// What the stage of a placed op must have: weights, and results of other
  /// placed ops.
  llvm::ArrayRef<mlir::Value> getNeeds(mlir::Operation *op) const {
    return needs.find(op)->second;
  }
  /// The placed ops that need `value`.
  llvm::ArrayRef<mlir::Operation *> getUsers(mlir::Value value) const;

  /// The placed ops, in order.
  llvm::SmallVector<mlir::Operation *> forward, backward;

private:
  void add(mlir::Operation *op, bool floating);

  mlir::Operation *firstOfBackward = nullptr;
  llvm::DenseSet<mlir::Value> gradients, trained;
  /// What a value comes down to: itself, unless its op floats.
  llvm::DenseMap<mlir::Value, llvm::SmallVector<mlir::Value, 1>> sources;
  llvm::DenseMap<mlir::Operation *, llvm::SmallVector<mlir::Value, 2>> needs;
  llvm::DenseMap<mlir::Value, llvm::SmallVector<mlir::Operation *, 2>> users;
};

/// The stage of each placed op, and those that hold each parameter.
struct Staging {
  using Stages = llvm::SmallVector<int64_t, 2>;

  const Stages &getHolders(mlir::FlatSymbolRefAttr parameter) const {
    return holders.find(parameter)->second;
  }
  /// The last holder up to `stage`, or else the first of all.
  int64_t findHolder(mlir::FlatSymbolRefAttr parameter, int64_t stage) const;

  int64_t count = 0;
  llvm::DenseMap<mlir::Operation *, int64_t> stageOf;
  /// In rising order.
  llvm::DenseMap<mlir::Attribute, Stages> holders;
};

/// Gives each placed op of the forward one of `staging.count` stages. If
/// `staging` has holders they are kept, and otherwise chosen. `cutAt` may name
/// the module that each stage after the first starts with.
mlir::LogicalResult placeForward(mlir::ModuleOp module, const StepGraph &graph,
                                 const CostModel &costs,
                                 llvm::ArrayRef<std::string> cutAt,
                                 Staging &staging);

/// The path of the module that an op of the forward comes from.
llvm::StringRef getModulePath(mlir::Operation *op);

/// Puts each op of the backward in the stage of its forward, given those and
/// all holders. No op of the backward then needs a gradient from an earlier
/// stage, and each dsx.gradient is with a holder.
void placeBackward(const StepGraph &graph, const CostModel &costs,
                   Staging &staging);

} // namespace dsx
