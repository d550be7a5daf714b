// Makes a one-device step one of several data ranks' steps.

#include "dialect/Builder.h"
#include "passes/Passes.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_DATAPARALLEL
#include "passes/Passes.h.inc"

namespace {

/// Adds the data axes to `given`, in which `ep` may be one of them already.
MeshAttr makeMesh(MeshAttr given, int64_t ranks, int64_t shards) {
  int64_t experts = std::max<int64_t>(
      given.getAxisSize(StringAttr::get(given.getContext(), expertAxis)), 1);
  SmallVector<MeshAxis> kept(given.getAxes());
  llvm::erase_if(kept, [&](const MeshAxis &axis) {
    return axis.name != expertAxis &&
           llvm::is_contained(given.getDataAxes(), axis);
  });
  MeshAttr mesh = MeshAttr::get(given.getContext(), kept);
  if (shards < 1 || shards == ranks)
    return mesh.withAxis("dp", ranks / experts);
  return mesh.withAxis(replicaAxis, ranks / shards)
      .withAxis("shard", shards / experts);
}

bool differsByRank(Operation *op, ArrayRef<MeshAxis> axes) {
  // A buffer too holds what the rank's own forwards have left in it.
  if (isa<InputOp>(op) || hasOwnEffects(op))
    return true;
  auto varies = [&](Value operand) {
    return llvm::any_of(axes, [&](const MeshAxis &axis) {
      return typeOf(operand).getLayout(axis.name).kind !=
             LayoutKind::Replicated;
    });
  };
  return isa<CotangentOp, ReceiveOp>(op) || op->hasAttr("stream") ||
         llvm::any_of(op->getOperands(), varies);
}

void averageGradients(AccumulateOp accumulate, BucketOp bucket) {
  accumulate.setScale(
      APFloat(1.0 / static_cast<double>(getMesh(bucket).getNumDataRanks())));
  SmallVector<StringAttr> axes = bucket.getSumAxes();
  if (axes.empty())
    return;
  Builder builder(accumulate);
  Value sum = accumulate.getValue();
  sum = DeferOp::create(builder, sum.getType(), accumulate.getTarget(), sum);
  for (StringAttr axis : axes)
    sum = builder.collective<AllReduceOp>(
        sum, axis, typeOf(sum).withAxis({axis, LayoutKind::Replicated}));
  accumulate.getValueMutable().set(sum);
}

LogicalResult distribute(FuncOp function, SymbolTable &symbols) {
  SmallVector<MeshAxis> axes = getMesh(function).getDataAxes();
  for (Operation &op : *function.getBody()) {
    if (isa<CallOp, GradientOp, FusionOp>(op) ||
        op.hasTrait<trait::Collective>())
      return op.emitOpError("cannot be made data-parallel; that pass needs the "
                            "one-device IR that dsx-bucket-state leaves");
    if (auto pack = dyn_cast<PackOp>(op))
      pack.getResult().setType(
          symbols.lookup<BucketOp>(pack.getTarget()).getTermType());
    else if (differsByRank(&op, axes))
      for (Value result : op.getResults())
        for (const MeshAxis &axis : axes)
          result.setType(
              typeOf(result).withAxis({axis.name, LayoutKind::Varying}));
  }
  for (AccumulateOp accumulate : function.getOps<AccumulateOp>())
    averageGradients(accumulate,
                     symbols.lookup<BucketOp>(accumulate.getTarget()));
  return success();
}

struct DataParallelPass : impl::DataParallelBase<DataParallelPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    MeshAttr given = getMesh(module), mesh = makeMesh(given, ranks, shards);
    if (llvm::all_of(mesh.getAxes(), [](const MeshAxis &axis) {
          return axis.name == pipelineAxis;
        }))
      return;
    bool laidOut = llvm::any_of(given.getDataAxes(), [](const MeshAxis &axis) {
      return axis.name != expertAxis;
    });
    if ((laidOut && given != mesh) || mesh.getNumDataRanks() != ranks) {
      emitError(module.getLoc()) << "the module is laid out for " << given
                                 << ", but the options ask for " << mesh;
      return signalPassFailure();
    }
    module->setAttr(meshAttrName, mesh);
    module->setAttr(keepsDeferredAttrName, UnitAttr::get(&getContext()));
    SymbolTable symbols(module);
    // The update sees no batch, and its types already say how its state lies.
    for (FuncOp function : module.getOps<FuncOp>())
      if (function.getSymName() != "update" &&
          failed(distribute(function, symbols)))
        return signalPassFailure();
  }
};

} // namespace
} // namespace dsx
