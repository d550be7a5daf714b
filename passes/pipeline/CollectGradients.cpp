// Lets gradients add up over the micro-batches, and reduces them after the
// last.

#include "dialect/Builder.h"
#include "passes/Passes.h"
#include "passes/analysis/GradientFlow.h"
#include "passes/analysis/Liveness.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_COLLECTGRADIENTS
#include "passes/Passes.h.inc"

namespace {

/// Adds each term to the running sum as soon as it is computed, and within the
/// op that computes it where that can be done.
void collectMember(PackOp pack, OpOperand &input, FlatSymbolRefAttr member) {
  TensorType type = typeOf(input.get());
  for (const MeshAxis &axis : getMesh(pack).getDataAxes())
    type = type.withAxis({axis.name, LayoutKind::Varying});
  Builder builder(pack);
  Value sum;
  for (auto [term, exclusive] : takeTerms(input)) {
    Operation *op = term.getDefiningOp();
    bool addsItself = exclusive && term.getType() == type &&
                      isa<MatmulOp, EmbeddingGradOp>(op) &&
                      op->getNumOperands() == 2;
    builder.setLoc(op->getLoc());
    // A term may appear twice.
    if (!sum || sum.getDefiningOp()->isBeforeInBlock(op))
      builder.setInsertionPoint(addsItself ? op : op->getNextNode());
    if (!sum)
      sum = AccumulatedOp::create(builder, type, member, pack.getTargetAttr());
    if (addsItself)
      op->insertOperands(2, sum);
    sum = addsItself ? term : builder.map<AddOp>(sum, term);
    builder.setInsertionPointAfterValue(sum);
  }
  AccumulateLocalOp::create(builder, member, sum, pack.getTargetAttr());
}

/// The ranks that share the bucket between stages add up last, when they have
/// the least to send.
void reduce(Builder &builder, BucketOp bucket) {
  MeshAttr mesh = getMesh(bucket);
  TensorType type = bucket.getTermType();
  SmallVector<int64_t> holders = bucket.getHolders();
  StringAttr across = builder.getStringAttr(pipelineAxis);
  if (holders.size() > 1)
    type = type.withAxis({across, LayoutKind::Partial});
  Value sum = DeferredOp::create(builder, type, bucket.getSymName());
  auto addUp = [&](StringAttr axis) {
    type = type.withAxis({axis, LayoutKind::Replicated});
    sum = builder.collective<AllReduceOp>(sum, axis, type);
  };
  for (StringAttr axis : bucket.getSumAxes()) {
    if (axis != bucket.getSplitAxis()) {
      addUp(axis);
      continue;
    }
    type = type.withShape(bucket.getType().getShape())
               .withAxis({axis, LayoutKind::Split, 0});
    sum = builder.collective<ReduceScatterOp>(sum, axis, type);
  }
  if (holders.size() > 1) {
    addUp(across);
    Value token = sum.getDefiningOp<WaitOp>().getToken();
    token.getDefiningOp<AllReduceOp>().setAmong(ArrayRef(holders));
  }
  AccumulateOp::create(
      builder, bucket.getSymName(), sum,
      APFloat(1.0 / static_cast<double>(mesh.getNumDataRanks())));
}

/// All ranks take the buckets in one order, so those that share some cannot
/// wait for each other in a circle.
void addReductions(PipelineOp pipeline, SymbolTable &symbols,
                   const DenseMap<StringRef, LocationAttr> &sources) {
  auto module = pipeline->getParentOfType<ModuleOp>();
  Builder builder(pipeline);
  std::vector<FuncOp> functions(pipeline.getNumRanks());
  for (BucketOp bucket : module.getOps<BucketOp>()) {
    if (!bucket.getAccumulated() || !bucket.needsReduction() ||
        !bucket.isTrained(symbols))
      continue;
    for (int64_t rank : bucket.getHolders()) {
      if (!functions[rank]) {
        builder.clearInsertionPoint();
        functions[rank] =
            FuncOp::create(builder, "reduce" + std::to_string(rank), nullptr);
        functions[rank].getRegion().emplaceBlock();
      }
      builder.setInsertionPointToEnd(functions[rank].getBody());
      builder.setLoc(sources.lookup_or(bucket.getSymName(), pipeline.getLoc()));
      reduce(builder, bucket);
    }
  }
  for (FuncOp function : functions)
    if (function)
      module.push_back(function);
}

/// The first stage ends last, with no bubble left for its reduction to run in.
/// So its last backward starts on each bucket as soon as that is complete.
void reduceEarly(SymbolTable &symbols) {
  llvm::MapVector<BucketOp, AccumulateLocalOp> lastTerms;
  for (StringRef name : {"backward0", "weight_grad0"})
    if (auto function = symbols.lookup<FuncOp>(name))
      for (AccumulateLocalOp term : function.getOps<AccumulateLocalOp>())
        lastTerms[symbols.lookup<BucketOp>(term.getBucket())] = term;
  for (auto [bucket, term] : lastTerms) {
    if (bucket.getStagesAttr().size() > 1 || !bucket.needsReduction())
      continue;
    Builder builder(term);
    builder.setInsertionPointAfter(term);
    reduce(builder, bucket);
  }
}

struct CollectGradientsPass : impl::CollectGradientsBase<CollectGradientsPass> {
  void runOnOperation() override {
    PipelineOp pipeline = findPipeline(getOperation());
    if (!pipeline)
      return;
    SymbolTable symbols(getOperation());
    bool trains = false;
    DenseMap<StringRef, LocationAttr> sources;
    for (FuncOp function : getOperation().getOps<FuncOp>()) {
      trains |= function.getKind() == "backward";
      for (PackOp pack : llvm::to_vector(function.getOps<PackOp>())) {
        if (!symbols.lookup<BucketOp>(pack.getTarget()).getAccumulated())
          continue;
        for (auto [input, member] :
             llvm::zip(pack->getOpOperands(), pack.getMembers()))
          collectMember(pack, input, cast<FlatSymbolRefAttr>(member));
        sources[pack.getTarget()] = pack.getLoc();
        eraseWithUsers(pack);
      }
    }
    if (!trains)
      return;
    reduceEarly(symbols);
    addReductions(pipeline, symbols, sources);
  }
};

} // namespace
} // namespace dsx
