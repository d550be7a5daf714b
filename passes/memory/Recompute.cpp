// Decides what is saved and what is recomputed. The comments speak of a
// forward and its backward, which is the usual case.

#include "passes/memory/Recompute.h"

#include "dialect/Builder.h"
#include "passes/analysis/Costs.h"
#include "passes/analysis/Liveness.h"
#include "passes/analysis/MinCut.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace dsx {
namespace {

/// The values of the forward to save, in order. Each value is an edge as wide
/// as its bytes, on paths from what cannot be recomputed to the backward. An op
/// that can be, at a price, has an edge that wide from the source.
SmallVector<Value> chooseSaved(FuncOp step, const DenseSet<Operation *> &later,
                               const RecomputeOptions &options) {
  FlowNetwork network;
  auto [prices, unsaved] = chooseRecomputePolicy(step, later, options);
  llvm::MapVector<Value, std::pair<size_t, size_t>> edges;
  for (Operation &op : *step.getBody()) {
    if (later.contains(&op))
      continue;
    size_t from = network.addNode();
    bool again = prices.contains(&op);
    network.addEdge(FlowNetwork::source, from,
                    prices.lookup_or(&op, FlowNetwork::unlimited));
    for (Value operand : again ? ValueRange(op.getOperands()) : ValueRange())
      network.addEdge(edges[operand].second, from, FlowNetwork::unlimited);
    for (Value result : op.getResults()) {
      size_t to = network.addNode();
      edges[result] = {from, to};
      // A token is not data.
      bool savable =
          isa<TensorType>(result.getType()) && !unsaved.contains(&op);
      network.addEdge(from, to,
                      savable ? estimateBytes(typeOf(result), options.hints) + 1
                              : FlowNetwork::unlimited);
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
        Operation *copy = builder.clone(*pending.pop_back_val(), mapping);
        if (!pending.empty() && isHeavy(copy))
          copy->setLoc(NameLoc::get(builder.getStringAttr(recomputedName),
                                    copy->getLoc()));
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
              const RecomputeOptions &options, size_t firstSlot,
              function_ref<bool(Operation *)> keepsPlace) {
  SmallVector<Value> saved = chooseSaved(source, later, options);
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
