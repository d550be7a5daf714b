// Dataflow decides, since ops that were merged have no one forward op. Any
// choice that lets gradients flow only towards the first stage is correct; this
// one sends little.

#include "passes/pipeline/StepGraph.h"

using namespace mlir;

namespace dsx {
namespace {

class BackwardPlacer {
public:
  BackwardPlacer(const StepGraph &graph, const CostModel &costs,
                 Staging &staging)
      : graph(graph), costs(costs), staging(staging) {}

  void run() {
    for (Operation *op : graph.forward)
      if (auto output = dyn_cast<OutputOp>(op))
        outputStages[output.getIndex()] = getStage(op);
    for (Operation *op : llvm::reverse(graph.backward))
      findFloor(op);
    for (Operation *op : graph.backward) {
      int64_t stage = std::max(floors[op], findLatest(op));
      staging.stageOf[op] = stage;
    }
    for (Operation *op : llvm::reverse(graph.backward))
      sink(op);
  }

private:
  int64_t getStage(Operation *op) const { return staging.stageOf.at(op); }

  /// An op must run no earlier in the model than the weights that it leads to.
  void findFloor(Operation *op) {
    int64_t floor = 0;
    if (auto gradient = dyn_cast<GradientOp>(op))
      floor = staging.getHolders(gradient.getTargetAttr()).front();
    // Only the stage of its forward has what that left behind.
    if (auto eager = dyn_cast<EagerGradOp>(op))
      floor = getStage(eager.getTicket().getDefiningOp());
    for (Value result : op->getResults())
      for (Operation *user : graph.getUsers(result))
        floor = std::max(floor, floors.lookup(user));
    floors[op] = floor;
  }

  /// The last stage that has a value of the forward without sending it for
  /// this.
  int64_t findLastHome(Value value) const {
    int64_t last = getStage(value.getDefiningOp());
    for (Operation *user : graph.getUsers(value))
      if (!graph.isInBackward(user))
        last = std::max(last, getStage(user));
    return last;
  }

  /// The last stage where all that `op` needs is at hand.
  int64_t findLatest(Operation *op) const {
    int64_t stage = staging.count - 1;
    if (auto cotangent = dyn_cast<CotangentOp>(op))
      return outputStages.lookup(cotangent.getIndex());
    SmallVector<FlatSymbolRefAttr> parameters;
    for (Value need : graph.getNeeds(op)) {
      Operation *source = need.getDefiningOp();
      if (auto weight = dyn_cast<WeightOp>(source))
        parameters.push_back(weight.getTargetAttr());
      else
        stage =
            std::min(stage, graph.isInBackward(source) ? getStage(source)
                                                       : findLastHome(need));
    }
    for (FlatSymbolRefAttr parameter : parameters)
      stage = std::min(stage, staging.findHolder(parameter, stage));
    if (auto gradient = dyn_cast<GradientOp>(op))
      stage = staging.findHolder(gradient.getTargetAttr(), stage);
    return stage;
  }

  /// Whether `stage` has `value` even if `op` stays where it is.
  bool isAtHand(Value value, int64_t stage, Operation *op) const {
    if (!graph.isInBackward(value.getDefiningOp()))
      return getStage(value.getDefiningOp()) <= stage;
    return llvm::any_of(graph.getUsers(value), [&](Operation *user) {
      return user != op && getStage(user) <= stage;
    });
  }

  /// Moves `op` to its users' stage, unless more would be sent for that.
  void sink(Operation *op) {
    int64_t target = -1, saving = 0;
    for (Value result : op->getResults()) {
      for (Operation *user : graph.getUsers(result))
        target = std::max(target, getStage(user));
      saving += graph.getUsers(result).empty() ? 0 : costs.getSendTime(result);
    }
    if (target < 0 || target >= getStage(op) || isa<EagerGradOp>(op))
      return;
    for (Value need : graph.getNeeds(op)) {
      auto weight = need.getDefiningOp<WeightOp>();
      if (weight &&
          staging.findHolder(weight.getTargetAttr(), target) != target)
        return;
      if (!weight && !isAtHand(need, target, op))
        saving -= costs.getSendTime(need);
    }
    if (saving >= 0)
      staging.stageOf[op] = target;
  }

  const StepGraph &graph;
  const CostModel &costs;
  Staging &staging;
  DenseMap<uint64_t, int64_t> outputStages;
  DenseMap<Operation *, int64_t> floors;
};

} // namespace

void placeBackward(const StepGraph &graph, const CostModel &costs,
                   Staging &staging) {
  BackwardPlacer(graph, costs, staging).run();
}

} // namespace dsx
