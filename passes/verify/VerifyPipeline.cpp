// Checks that the stages of a pipeline fit each other, their buckets and their
// schedule.

#include "passes/Passes.h"
#include "passes/pipeline/ScheduleOps.h"

#include <map>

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

LogicalResult verifySchedule(PipelineOp pipeline) {
  std::optional<ScheduleKind> kind = getScheduleKind(pipeline);
  if (!kind)
    return failure();
  if (std::optional<std::string> fault =
          findFault(readSchedule(pipeline, *kind)))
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
