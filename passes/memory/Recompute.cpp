// Decides what is saved and what is recomputed. The comments speak of a
// forward and its backward, which is the usual case.

#include "passes/memory/Recompute.h"

#include "dialect/Builder.h"
#include "passes/analysis/Costs.h"
#include "passes/analysis/Liveness.h"

#include "mlir/IR/IRMapping.h"

#include <algorithm>
#include <limits>
#include <vector>

using namespace mlir;

namespace dsx {
namespace {

/// Finds a minimum cut by Dinic's algorithm, without recursion: paths are as
/// long as a model is deep.
class FlowNetwork {
public:
  static constexpr size_t source = 0, sink = 1;
  static constexpr int64_t unlimited = std::numeric_limits<int64_t>::max() / 2;

  size_t addNode();
  void addEdge(size_t from, size_t to, int64_t capacity);

  /// For each node, whether it is on the sink's side of the minimum cut that
  /// lies nearest the sink. Some cut must be finite.
  std::vector<bool> findSinkSide();

private:
  /// Edges come in pairs: `index ^ 1` is the reverse of `index`.
  struct Edge {
    size_t to;
    int64_t room;
  };

  /// Each node's distance from the sink over edges with room, or -1.
  std::vector<int> measureDistances() const;
  /// Fills all shortest paths from the source to the sink.
  void pushFlow(const std::vector<int> &distances);

  std::vector<Edge> edges;
  std::vector<std::vector<size_t>> outgoing{2};
};

size_t FlowNetwork::addNode() {
  outgoing.emplace_back();
  return outgoing.size() - 1;
}

void FlowNetwork::addEdge(size_t from, size_t to, int64_t capacity) {
  outgoing[from].push_back(edges.size());
  edges.push_back({to, capacity});
  outgoing[to].push_back(edges.size());
  edges.push_back({from, 0});
}

std::vector<int> FlowNetwork::measureDistances() const {
  std::vector<int> distances(outgoing.size(), -1);
  distances[sink] = 0;
  std::vector<size_t> queue{sink};
  for (size_t head = 0; head < queue.size(); ++head) {
    size_t node = queue[head];
    for (size_t index : outgoing[node]) {
      size_t from = edges[index].to;
      if (edges[index ^ 1].room == 0 || distances[from] >= 0)
        continue;
      distances[from] = distances[node] + 1;
      queue.push_back(from);
    }
  }
  return distances;
}

void FlowNetwork::pushFlow(const std::vector<int> &distances) {
  // For each node, the first of its edges that is not known to be a dead end.
  std::vector<size_t> next(outgoing.size(), 0);
  std::vector<size_t> path;
  while (true) {
    size_t node = path.empty() ? source : edges[path.back()].to;
    if (node == sink) {
      int64_t flow = unlimited;
      for (size_t index : path)
        flow = std::min(flow, edges[index].room);
      for (size_t index : path) {
        edges[index].room -= flow;
        edges[index ^ 1].room += flow;
      }
      path.clear();
    } else if (next[node] < outgoing[node].size()) {
      size_t index = outgoing[node][next[node]];
      if (edges[index].room > 0 &&
          distances[edges[index].to] == distances[node] - 1)
        path.push_back(index);
      else
        ++next[node];
    } else if (path.empty()) {
      return;
    } else {
      ++next[edges[path.back() ^ 1].to];
      path.pop_back();
    }
  }
}

std::vector<bool> FlowNetwork::findSinkSide() {
  std::vector<int> distances = measureDistances();
  while (distances[source] >= 0) {
    pushFlow(distances);
    distances = measureDistances();
  }
  std::vector<bool> sinkSide;
  sinkSide.reserve(distances.size());
  for (int distance : distances)
    sinkSide.push_back(distance >= 0);
  return sinkSide;
}

/// The values of the forward to save, in order. Each value is an edge as wide
/// as its bytes, on paths from what cannot be recomputed to the backward. An op
/// that can be, at a price, has an edge that wide from the source.
SmallVector<Value> chooseSaved(FuncOp step, const DenseSet<Operation *> &later,
                               const RecomputeOptions &options) {
  FlowNetwork network;
  Prices prices = priceRecomputation(step, later, options);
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
      // A view has no memory of its own to save, and a token is not data.
      bool savable =
          isa<TensorType>(result.getType()) &&
          !(again && (op.hasTrait<trait::View>() ||
                      options.level == RecomputeOptions::everything));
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
