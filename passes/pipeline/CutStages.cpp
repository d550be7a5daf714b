// Makes a function of each stage, with the messages between them.

#include "dialect/Builder.h"
#include "passes/Passes.h"
#include "passes/analysis/GradientFlow.h"
#include "passes/pipeline/Schedule.h"
#include "passes/pipeline/StepGraph.h"

#include "mlir/IR/IRMapping.h"

#include <deque>

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_CUTSTAGES
#include "passes/Passes.h.inc"

namespace {

/// Gives each term of a gradient a dsx.gradient of its own, so that the stages
/// that share a weight need not pass its sum along.
void separateTerms(FuncOp step) {
  Block::iterator backward = findBackward(step);
  for (GradientOp gradient : llvm::to_vector(step.getOps<GradientOp>())) {
    Operation *start = &*backward;
    for (const SumTerm &term : takeTerms(gradient.getValueMutable())) {
      Operation *op = term.value.getDefiningOp();
      Builder builder(gradient);
      builder.setInsertionPointAfter(op->isBeforeInBlock(start) ? start : op);
      GradientOp::create(builder, gradient.getTargetAttr(), term.value);
    }
    gradient.erase();
  }
}

class StageWriter {
public:
  StageWriter(FuncOp step, const StepGraph &graph, const Staging &staging)
      : step(step), graph(graph), staging(staging), stages(staging.count) {}

  void run() {
    for (Operation *op :
         llvm::concat<Operation *const>(graph.forward, graph.backward)) {
      int64_t stage = staging.stageOf.at(op);
      if (auto gradient = dyn_cast<GradientOp>(op))
        addTerm(gradient, stage);
      else
        copy(op, stage, graph.isInBackward(op));
    }
    OpBuilder builder(step);
    for (auto [number, stage] : llvm::enumerate(stages)) {
      auto function = FuncOp::create(builder, step.getLoc(),
                                     "step" + std::to_string(number), nullptr);
      finish(stage, function.getRegion().emplaceBlock());
    }
  }

private:
  struct Stage {
    /// What marks the start of the backward stands in `arrivals`.
    Block forward, arrivals, backward;
    IRMapping mapping;
    /// Pinned terms are kept apart, by their ops.
    llvm::MapVector<std::pair<StringRef, Operation *>, Value> gradients;
  };

  Block &getSection(int64_t stage, bool backward) {
    return backward ? stages[stage].backward : stages[stage].forward;
  }

  OpBuilder atEndOf(Block &block) {
    OpBuilder builder(step.getContext());
    builder.setInsertionPointToEnd(&block);
    return builder;
  }

  void copy(Operation *op, int64_t stage, bool backward) {
    for (Value operand : op->getOperands())
      fetch(operand, stage, backward);
    Block &section = isa<CotangentOp>(op)
                         ? stages[stage].arrivals
                         : getSection(stage, backward && !isa<WeightOp>(op));
    atEndOf(section).clone(*op, stages[stage].mapping);
  }

  /// `value` as `stage` has it: computed there, or passed on from its home.
  Value fetch(Value value, int64_t stage, bool backward) {
    IRMapping &mapping = stages[stage].mapping;
    if (Value known = mapping.lookupOrNull(value))
      return known;
    Operation *op = value.getDefiningOp();
    int64_t home = graph.floats(op) ? stage : staging.stageOf.at(op);
    if (auto weight = dyn_cast<WeightOp>(op))
      home = staging.findHolder(weight.getTargetAttr(), stage);
    if (home == stage) {
      copy(op, stage, backward);
      return mapping.lookup(value);
    }

    bool back = home > stage, isGradient = graph.isGradient(value);
    int64_t neighbour = stage + (back ? 1 : -1);
    Value there = fetch(value, neighbour, back);
    size_t index =
        messages.try_emplace({value, back}, messages.size()).first->second;
    OpBuilder sender = atEndOf(getSection(neighbour, back));
    SendOp::create(sender, op->getLoc(), there, index, /*codec=*/nullptr);
    OpBuilder receiver =
        atEndOf(isGradient ? stages[stage].arrivals : getSection(stage, back));
    Value here = ReceiveOp::create(receiver, op->getLoc(), value.getType(),
                                   index, isGradient, /*codec=*/nullptr);
    mapping.map(value, here);
    return here;
  }

  void addTerm(GradientOp gradient, int64_t stage) {
    Value term = fetch(gradient.getValue(), stage, /*backward=*/true);
    Value &sum = stages[stage].gradients[{
        gradient.getTarget(),
        isReproducible(step) ? gradient.getOperation() : nullptr}];
    Builder builder(gradient);
    builder.setInsertionPointToEnd(&stages[stage].backward);
    sum = sum ? builder.map<AddOp>(sum, term) : term;
  }

  void finish(Stage &stage, Block &body) {
    OpBuilder builder = atEndOf(stage.backward);
    for (auto [key, sum] : stage.gradients)
      GradientOp::create(builder, sum.getLoc(), key.first, sum);
    if (stage.arrivals.empty() && !stage.backward.empty())
      atEndOf(stage.arrivals).clone(*findBackward(step));
    for (Block *section : {&stage.forward, &stage.arrivals, &stage.backward})
      body.getOperations().splice(body.end(), section->getOperations());
  }

  FuncOp step;
  const StepGraph &graph;
  const Staging &staging;
  std::deque<Stage> stages;
  /// The index of each value that is sent, on its way up or back.
  DenseMap<std::pair<Value, int>, size_t> messages;
};

/// Takes the holders from the buckets of an earlier compile, if there are any.
LogicalResult readHolders(ModuleOp module, Staging &staging) {
  if (module.getOps<BucketOp>().empty())
    return success();
  for (BucketOp bucket : module.getOps<BucketOp>())
    for (Attribute member : bucket.getMembers())
      if (std::optional<ArrayRef<int64_t>> stages = bucket.getStages())
        staging.holders[member].assign(*stages);
  for (ParameterOp parameter : module.getOps<ParameterOp>())
    if (!staging.holders.contains(FlatSymbolRefAttr::get(parameter)))
      return parameter.emitOpError("is in no bucket that has stages");
  return success();
}

ArrayAttr listStarts(MLIRContext *context, const StepGraph &graph,
                     const Staging &staging) {
  SmallVector<StringRef> starts(staging.count);
  for (Operation *op : graph.forward)
    if (StringRef &start = starts[staging.stageOf.at(op)]; start.empty())
      start = getModulePath(op);
  return mlir::Builder(context).getStrArrayAttr(starts);
}

struct CutStagesPass : impl::CutStagesBase<CutStagesPass> {
  using Base::Base;

  void runOnOperation() override {
    auto step = getOperation().lookupSymbol<FuncOp>("step");
    if (step && ranks > 1 && failed(cut(getOperation(), step)))
      signalPassFailure();
  }

  LogicalResult cut(ModuleOp module, FuncOp step) {
    std::optional<ScheduleKind> kind = parseScheduleKind(schedule.getValue());
    if (!kind)
      return emitError(module.getLoc(), "unknown schedule ") << schedule;
    for (Operation &op : *step.getBody())
      if (isa<CallOp, ReadOp, PackOp, FusionOp, SaveOp, SavedOp>(op) ||
          op.hasTrait<trait::Collective>())
        return op.emitOpError("cannot be cut into stages; that pass needs "
                              "inlined IR for one device");
    SmallVector<int64_t> rankOfStage;
    llvm::append_range(rankOfStage, placeStages(*kind, ranks));
    PipelineOp earlier = findPipeline(module);
    if (earlier && (earlier.getSchedule() != schedule ||
                    earlier.getRanks() != ArrayRef(rankOfStage)))
      return earlier.emitOpError("is not the one that the options ask for");

    if (!isReproducible(module))
      separateTerms(step);
    CostModel costs(rates, llvm::to_vector(hints));
    StepGraph graph(step, costs);
    Staging staging;
    staging.count = std::ssize(rankOfStage);
    if (failed(readHolders(module, staging)) ||
        failed(placeForward(module, graph, costs, llvm::to_vector(cutAt),
                            staging)))
      return failure();
    placeBackward(graph, costs, staging);

    auto builder = OpBuilder::atBlockBegin(module.getBody());
    if (!earlier)
      PipelineOp::create(builder, builder.getUnknownLoc(), schedule.getValue(),
                         rankOfStage, listStarts(&getContext(), graph, staging),
                         /*nanoseconds=*/nullptr, /*fixed=*/false);
    else
      earlier->moveBefore(&module.getBody()->front());
    for (ParameterOp parameter : module.getOps<ParameterOp>())
      parameter.setStages(ArrayRef<int64_t>(
          staging.getHolders(FlatSymbolRefAttr::get(parameter))));
    module->setAttr(meshAttrName,
                    getMesh(module).withAxis(pipelineAxis, ranks));
    StageWriter(step, graph, staging).run();
    step.erase();
    return success();
  }
};

} // namespace
} // namespace dsx
