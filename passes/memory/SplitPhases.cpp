// Decides what the forward saves and what the backward computes again, and
// makes a function of each.

#include "dialect/Builder.h"
#include "passes/Passes.h"
#include "passes/analysis/Liveness.h"
#include "passes/analysis/MinCut.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_SPLITPHASES
#include "passes/Passes.h.inc"

namespace {

/// Says which ops of a forward the backward may run again. It must see them in
/// their order.
class RecomputePolicy {
public:
  explicit RecomputePolicy(FuncOp step) {
    for (AssignOp assign : step.getOps<AssignOp>())
      overwritten.insert(assign.getIndex());
  }

  bool allows(Operation *op) {
    if (closesSkipConnection(op))
      return false;
    if (auto input = dyn_cast<InputOp>(op))
      return !overwritten.contains(input.getIndex());
    bool cheap = op->hasTrait<trait::Elementwise>() ||
                 op->hasTrait<trait::View>() ||
                 op->hasTrait<trait::Generator>() ||
                 isa<LiteralOp, WeightOp, ReadOp, AllGatherOp>(op);
    if (auto wait = dyn_cast<WaitOp>(op))
      cheap = wait.getToken().getDefiningOp<AllGatherOp>() != nullptr;
    if (!cheap)
      return false;
    bool onlyWeights = llvm::all_of(op->getOperands(), [&](Value operand) {
      return fromWeights.contains(operand);
    });
    bool needsGather = isa<AllGatherOp>(op) ||
                       llvm::any_of(op->getOperands(), [&](Value operand) {
                         return fromGather.contains(operand);
                       });
    // Were an activation recomputed from gathered weights, sizes would decide
    // which buckets the backward gathers, and ranks' sizes differ.
    if (!onlyWeights)
      return !needsGather;
    fromWeights.insert_range(op->getResults());
    if (needsGather)
      fromGather.insert_range(op->getResults());
    return true;
  }

private:
  /// Were the sums of a residual stream computed again, the backward would
  /// start by making those of all layers at once.
  bool closesSkipConnection(Operation *op) {
    int depth = 0;
    for (Value operand : op->getOperands())
      depth = std::max(depth, depths.lookup(operand));
    for (Value result : op->getResults())
      depths[result] = depth + (isa<MatmulOp, AtenOp>(op) ? 1 : 0);
    auto sum = dyn_cast<AddOp>(op);
    return sum && shapeOf(sum.getLhs()) == shapeOf(sum.getRhs()) &&
           depths.lookup(sum.getLhs()) != depths.lookup(sum.getRhs());
  }

  /// The most products on a path to each value.
  DenseMap<Value, int> depths;
  DenseSet<uint64_t> overwritten;
  /// Values that follow cheaply from weights and constants alone.
  DenseSet<Value> fromWeights;
  /// Those of them that need a gather.
  DenseSet<Value> fromGather;
};

/// The values of the forward to save, in order. Each value is an edge as wide
/// as its bytes, on paths from what cannot be recomputed to the backward.
SmallVector<Value> chooseSaved(FuncOp step, Block::iterator backward) {
  FlowNetwork network;
  RecomputePolicy policy(step);
  llvm::MapVector<Value, std::pair<size_t, size_t>> edges;
  for (Operation &op : llvm::make_range(step.getBody()->begin(), backward)) {
    bool again = policy.allows(&op);
    for (Value result : op.getResults()) {
      size_t from = network.addNode(), to = network.addNode();
      edges[result] = {from, to};
      // A view has no memory of its own to save, and a token is not data.
      bool savable = isa<TensorType>(result.getType()) &&
                     !(again && op.hasTrait<trait::View>());
      network.addEdge(from, to,
                      savable ? estimateBytes(typeOf(result)) + 1
                              : FlowNetwork::unlimited);
      if (!again)
        network.addEdge(FlowNetwork::source, from, FlowNetwork::unlimited);
      else
        for (Value operand : op.getOperands())
          network.addEdge(edges[operand].second, from, FlowNetwork::unlimited);
    }
  }
  for (Operation &op : llvm::make_range(backward, step.getBody()->end()))
    for (Value operand : op.getOperands())
      if (auto *edge = edges.find(operand); edge != edges.end())
        network.addEdge(edge->second.second, FlowNetwork::sink,
                        FlowNetwork::unlimited);

  // Of equally small cuts, the one nearest the backward recomputes least.
  std::vector<bool> inBackward = network.findSinkSide();
  SmallVector<Value> saved;
  for (auto &[value, edge] : edges)
    if (!inBackward[edge.first] && inBackward[edge.second])
      saved.push_back(value);
  return saved;
}

/// Copies ops into the backward, each after the forward's values that it needs.
class BackwardBuilder {
public:
  BackwardBuilder(FuncOp backward, ArrayRef<Value> saved)
      : builder(OpBuilder::atBlockEnd(backward.getBody())) {
    for (auto [index, value] : llvm::enumerate(saved))
      slots[value] = index;
  }

  void append(Operation *op) {
    SmallVector<Operation *> pending{op};
    while (!pending.empty()) {
      OperandRange operands = pending.back()->getOperands();
      auto missing = llvm::find_if(
          operands, [&](Value operand) { return !mapping.contains(operand); });
      if (missing == operands.end()) {
        builder.clone(*pending.pop_back_val(), mapping);
        continue;
      }
      Value value = *missing;
      if (auto slot = slots.find(value); slot != slots.end())
        mapping.map(value, SavedOp::create(builder, value.getLoc(),
                                           value.getType(), slot->second));
      else
        pending.push_back(value.getDefiningOp());
    }
  }

private:
  OpBuilder builder;
  DenseMap<Value, size_t> slots;
  IRMapping mapping;
};

void splitOffBackward(FuncOp step, Block::iterator start) {
  SmallVector<Value> saved = chooseSaved(step, start);
  Builder builder(step);
  builder.setInsertionPointAfter(step);
  auto backward = FuncOp::create(builder, "backward", /*visibility=*/nullptr);
  backward.getRegion().emplaceBlock();
  auto ops = llvm::to_vector(
      llvm::make_pointer_range(llvm::make_range(start, step.getBody()->end())));
  BackwardBuilder copier(backward, saved);
  for (Operation *op : ops)
    copier.append(op);
  for (Operation *op : llvm::reverse(ops))
    op->erase();
  for (auto [index, value] : llvm::enumerate(saved)) {
    builder.setInsertionPointAfterValue(value);
    SaveOp::create(builder, value.getLoc(), value, index);
  }
}

/// A token cannot be saved, so each phase must await what it starts.
LogicalResult checkSplittable(FuncOp step, Block::iterator backward) {
  for (Operation &op : llvm::make_range(backward, step.getBody()->end()))
    for (Value operand : op.getOperands())
      if (!isa<TensorType>(operand.getType()) &&
          operand.getDefiningOp()->isBeforeInBlock(&*backward))
        return op.emitOpError("needs a ")
               << describe(operand.getType())
               << " from the forward, which cannot be saved";
  return success();
}

struct SplitPhasesPass : impl::SplitPhasesBase<SplitPhasesPass> {
  void runOnOperation() override {
    auto step = getOperation().lookupSymbol<FuncOp>("step");
    if (!step)
      return;
    Block::iterator backward = findBackward(step);
    if (failed(checkSplittable(step, backward)))
      return signalPassFailure();
    if (backward != step.getBody()->end())
      splitOffBackward(step, backward);
    step.setSymName("forward");
    eraseDeadOps(step);
  }
};

} // namespace
} // namespace dsx
