// Makes a one-device step one of several data ranks' steps.

#include "dialect/Builder.h"
#include "passes/Passes.h"

#include "llvm/ADT/MapVector.h"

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
  if (auto input = dyn_cast<InputOp>(op))
    return !input.getShared();
  if (hasOwnEffects(op))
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

/// Makes `value` the same along each of `axes` in turn.
template <typename Collective>
Value unify(Builder &builder, Value value, ArrayRef<StringAttr> axes) {
  for (StringAttr axis : axes)
    value = builder.collective<Collective>(
        value, axis, typeOf(value).withAxis({axis, LayoutKind::Replicated}));
  return value;
}

void averageGradients(AccumulateOp accumulate, BucketOp bucket) {
  accumulate.setScale(
      APFloat(1.0 / static_cast<double>(getMesh(bucket).getNumDataRanks())));
  SmallVector<StringAttr> axes = bucket.getSumAxes();
  if (axes.empty())
    return;
  Builder builder(accumulate);
  Value own = accumulate.getValue();
  own = DeferOp::create(builder, own.getType(), accumulate.getTarget(), own);
  accumulate.getValueMutable().set(unify<AllReduceOp>(builder, own, axes));
}

/// Gives updated buffers the values of rank 0, as DDP does, with one message
/// for each element type. Even a count of rows differs from rank to rank.
void replicateBuffers(FuncOp function, ArrayRef<MeshAxis> dataAxes) {
  if (dataAxes.empty())
    return;
  auto axes = llvm::map_to_vector(
      llvm::reverse(dataAxes), [](const MeshAxis &axis) { return axis.name; });
  DenseSet<uint64_t> shared;
  for (InputOp input : function.getOps<InputOp>())
    if (input.getShared())
      shared.insert(input.getIndex());
  llvm::MapVector<Type, SmallVector<AssignOp>> byElement;
  for (AssignOp assign : function.getOps<AssignOp>())
    if (shared.contains(assign.getIndex()))
      byElement[elementOf(assign.getValue())].push_back(assign);

  for (auto &[element, assigns] : byElement) {
    Builder builder(assigns.back());
    builder.setInsertionPoint(function.getBody(), findBackward(function));
    SmallVector<Value> pieces;
    for (AssignOp assign : assigns)
      pieces.push_back(builder.reshape(
          assign.getValue(), {assign.getValue().getType().getNumElements()}));
    Value all = unify<ReplicateOp>(builder, builder.concat(pieces, 0), axes);
    Size start = 0;
    for (auto [assign, piece] : llvm::zip(assigns, pieces)) {
      Size length = shapeOf(piece)[0];
      Value value = builder.reshape(builder.slice(all, 0, start, length),
                                    shapeOf(assign.getValue()));
      AssignOp::create(builder, value, assign.getIndex());
      assign.erase();
      start = start + length;
    }
  }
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
  replicateBuffers(function, axes);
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
