// Decides what is saved and what is computed again. The comments speak of a
// forward and its backward, which is the usual case.

#include "passes/memory/Recompute.h"

#include "dialect/Builder.h"
#include "passes/analysis/Liveness.h"
#include "passes/analysis/MinCut.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace dsx {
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
    if (isa<SavedOp, CotangentOp, LossScaleOp>(op))
      return true;
    bool cheap = op->hasTrait<trait::Elementwise>() ||
                 op->hasTrait<trait::View>() ||
                 op->hasTrait<trait::Generator>() ||
                 isa<LiteralOp, WeightOp, ReadOp, AllGatherOp>(op);
    if (auto wait = dyn_cast<WaitOp>(op))
      cheap = wait.getToken().getDefiningOp<AllGatherOp>() != nullptr;
    // Otherwise a rank would save the other ranks' pieces too.
    if (auto move = dyn_cast<ReshardOp>(op))
      cheap = move.getFromAttr() && !move.getToAttr();
    cheap |= isa<RotateOp>(op);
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
      depths[result] =
          depth + (isa<MatmulOp, GroupedMatmulOp, AtenOp>(op) ? 1 : 0);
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
SmallVector<Value> chooseSaved(FuncOp step,
                               const DenseSet<Operation *> &later) {
  FlowNetwork network;
  RecomputePolicy policy(step);
  llvm::MapVector<Value, std::pair<size_t, size_t>> edges;
  for (Operation &op : *step.getBody()) {
    if (later.contains(&op))
      continue;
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
  for (Operation &op : *step.getBody())
    for (Value operand : op.getOperands())
      if (auto *edge = edges.find(operand);
          edge != edges.end() && later.contains(&op))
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
  BackwardBuilder(FuncOp backward, ArrayRef<Value> saved, size_t firstSlot)
      : builder(OpBuilder::atBlockEnd(backward.getBody())) {
    for (auto [index, value] : llvm::enumerate(saved))
      slots[value] = firstSlot + index;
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

} // namespace

void splitOff(FuncOp source, const DenseSet<Operation *> &later, StringRef kind,
              size_t firstSlot, function_ref<bool(Operation *)> keepsPlace) {
  SmallVector<Value> saved = chooseSaved(source, later);
  Builder builder(source);
  builder.setInsertionPointAfter(source);
  auto target =
      FuncOp::create(builder, source.nameSibling(kind), /*visibility=*/nullptr);
  target.getRegion().emplaceBlock();
  BackwardBuilder copier(target, saved, firstSlot);
  for (Operation &op : *source.getBody())
    if (later.contains(&op) || (keepsPlace && keepsPlace(&op)))
      copier.append(&op);
  for (Operation &op :
       llvm::make_early_inc_range(llvm::reverse(*source.getBody())))
    if (later.contains(&op))
      op.erase();
  for (auto [index, value] : llvm::enumerate(saved)) {
    builder.setInsertionPointAfterValue(value);
    SaveOp::create(builder, value.getLoc(), value, firstSlot + index);
  }
  eraseDeadOps(target);
}

} // namespace dsx
