// Checks that the stages of a pipeline fit each other, their buckets and their
// schedule.

#include "passes/Passes.h"
#include "passes/analysis/WeightGathers.h"
#include "passes/pipeline/ScheduleOps.h"
#include "passes/verify/StreamSimulator.h"

#include <map>
#include <numeric>

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_VERIFYPIPELINE
#include "passes/Passes.h.inc"

namespace {

LogicalResult verifyMessages(ModuleOp module) {
  // By the kind of function, the stage that it is for, and its index.
  std::map<std::tuple<StringRef, int64_t, uint64_t>, SendOp> sends;
  for (FuncOp function : module.getOps<FuncOp>()) {
    StringRef kind = function.getKind();
    int64_t next =
        function.getNumber().value_or(0) + (kind == "forward" ? 1 : -1);
    for (SendOp send : function.getOps<SendOp>()) {
      if (kind != "forward" && kind != "backward")
        return send.emitOpError("must stand in a forward or a backward");
      sends[{kind, next, send.getIndex()}] = send;
    }
  }
  for (FuncOp function : module.getOps<FuncOp>()) {
    for (ReceiveOp receive : function.getOps<ReceiveOp>()) {
      auto found =
          sends.find({function.getKind(), function.getNumber().value_or(0),
                      receive.getIndex()});
      if (found == sends.end())
        return receive.emitOpError("has no dsx.send in the neighbouring stage");
      if (failed(expectLike(receive, "a result", receive,
                            found->second.getValue().getType())))
        return failure();
      sends.erase(found);
    }
  }
  if (!sends.empty())
    return sends.begin()->second.emitOpError(
        "has no dsx.receive in the neighbouring stage");
  return success();
}

LogicalResult verifyBuckets(ModuleOp module) {
  SymbolTable symbols(module);
  DenseSet<std::pair<Operation *, int64_t>> reduced;
  SmallVector<std::pair<AccumulateLocalOp, BucketOp>> collects;
  for (FuncOp function : module.getOps<FuncOp>()) {
    for (Operation &op : *function.getBody()) {
      auto name = op.getAttrOfType<FlatSymbolRefAttr>(
          isa<AccumulateLocalOp, AccumulatedOp>(op) ? "bucket" : "target");
      auto bucket = name ? symbols.lookup<BucketOp>(name.getAttr()) : nullptr;
      if (!bucket)
        continue;
      std::optional<int64_t> rank = function.getPipelineRank();
      if (!rank || !llvm::is_contained(bucket.getHolders(), *rank))
        return op.emitOpError("uses ") << name << ", which its rank lacks";
      if (isa<DeferredOp>(op) && function.getKind() == "reduce")
        reduced.insert({bucket, *rank});
      if (auto collect = dyn_cast<AccumulateLocalOp>(op))
        collects.emplace_back(collect, bucket);
    }
  }
  for (auto [collect, bucket] : collects)
    for (int64_t rank : bucket.getHolders())
      if (bucket.needsReduction() && !reduced.contains({bucket, rank}))
        return collect.emitOpError("accumulates gradients that rank ")
               << rank << " never reduces";
  return success();
}

/// The ranks of a stage all run these commands, which the header before each
/// function checks, so one of them stands for the stage.
StreamCommands listCommands(FuncOp function, int rank, int ranks) {
  StreamCommands commands;
  DenseMap<Operation *, size_t> started;
  for (Operation &op : *function.getBody()) {
    if (auto wait = dyn_cast<WaitOp>(op))
      if (auto start = started.find(wait.getToken().getDefiningOp());
          start != started.end())
        commands.emplace_back(StreamWait{start->second});
    auto axis = op.getAttrOfType<StringAttr>("axis");
    if (!op.hasTrait<trait::Collective>() || !axis)
      continue;
    StreamStart start{
        findStream(axis.getValue()), {rank}, op.getName().getStringRef().str()};
    if (auto among = op.getAttrOfType<DenseI64ArrayAttr>("among")) {
      start.stream = Stream::Buckets;
      start.ranks.assign(among.asArrayRef().begin(), among.asArrayRef().end());
    } else if (axis == pipelineAxis) {
      start.ranks.resize(ranks);
      std::iota(start.ranks.begin(), start.ranks.end(), 0);
    }
    if (Operation *source = findCarriedBucket(&op))
      start.name +=
          " of @" +
          source->getAttrOfType<FlatSymbolRefAttr>("target").getValue().str();
    started[&op] = commands.size();
    commands.emplace_back(std::move(start));
  }
  return commands;
}

/// All that a rank starts in a step. Each message is awaited at once, so the
/// proof holds wherever the executor really waits for it.
StreamCommands listStep(const Schedule &schedule, int rank,
                        SymbolTable &symbols) {
  StreamCommands all;
  llvm::StringMap<StreamCommands> functions;
  auto append = [&](const StreamCommands &commands) {
    size_t first = all.size();
    for (const auto &command : commands)
      if (auto *wait = std::get_if<StreamWait>(&all.emplace_back(command)))
        wait->command += first;
  };
  auto call = [&](StringRef kind, int number) {
    std::string name = kind.str() + std::to_string(number);
    auto [entry, isNew] = functions.try_emplace(name);
    if (auto function = isNew ? symbols.lookup<FuncOp>(name) : nullptr)
      entry->second =
          listCommands(function, rank, static_cast<int>(schedule.steps.size()));
    append(entry->second);
  };
  for (const auto &[kind, work] : schedule.steps[rank]) {
    if (kind == Step::Kind::Compute) {
      call(work.kind == Work::Kind::Forward      ? "forward"
           : work.kind == Work::Kind::WeightGrad ? "weight_grad"
                                                 : "backward",
           work.stage);
      continue;
    }
    int sender = schedule.rankOfStage[work.stage];
    int receiver =
        schedule.rankOfStage[schedule.findConsumer(work).value_or(work.stage)];
    append(
        {StreamStart{Stream::Messages,
                     {std::min(sender, receiver), std::max(sender, receiver)},
                     "the message from " + describe(work)},
         StreamWait{0}});
  }
  call("reduce", rank);
  return all;
}

LogicalResult verifySchedule(PipelineOp pipeline) {
  std::optional<ScheduleKind> kind = getScheduleKind(pipeline);
  if (!kind)
    return failure();
  Schedule schedule = readSchedule(pipeline, *kind);
  if (std::optional<std::string> fault = findFault(schedule))
    return pipeline.emitError(*fault);
  SymbolTable symbols(pipeline->getParentOp());
  std::vector<StreamCommands> ranks(schedule.steps.size());
  for (auto [rank, commands] : llvm::enumerate(ranks))
    commands = listStep(schedule, static_cast<int>(rank), symbols);
  if (std::optional<std::string> fault = findStreamFault(ranks))
    return pipeline.emitError(*fault);
  return success();
}

struct VerifyPipelinePass : impl::VerifyPipelineBase<VerifyPipelinePass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (PipelineOp pipeline = findPipeline(module))
      if (failed(verifyMessages(module)) || failed(verifyBuckets(module)) ||
          failed(verifySchedule(pipeline)))
        signalPassFailure();
    markAllAnalysesPreserved();
  }
};

} // namespace
} // namespace dsx
