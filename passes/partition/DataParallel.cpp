// Makes a one-device step one of several data ranks' steps.

#include "dialect/Builder.h"
#include "passes/Passes.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_DATAPARALLEL
#include "passes/Passes.h.inc"

namespace {

/// Adds the data axes to those of `given` that are not.
MeshAttr makeMesh(MeshAttr given, int64_t ranks, int64_t shards) {
  SmallVector<MeshAxis> axes(
      given.getAxes().drop_back(given.getDataAxes().size()));
  auto add = [&](StringRef name, int64_t size) {
    axes.push_back({StringAttr::get(given.getContext(), name), size});
  };
  if (shards <= 1 || shards == ranks) {
    add("dp", ranks);
  } else {
    add("replica", ranks / shards);
    add("shard", shards);
  }
  return MeshAttr::get(given.getContext(), axes);
}

void setLayout(Value value, MeshAttr mesh, LayoutKind kind) {
  for (const MeshAxis &axis : mesh.getDataAxes())
    value.setType(typeOf(value).withAxis({axis.name, kind}));
}

bool hasLayout(Value value) { return !typeOf(value).getLayout().empty(); }

bool differsByRank(Operation *op) {
  if (auto input = dyn_cast<InputOp>(op))
    return !input.getShared();
  if (auto aten = dyn_cast<AtenOp>(op); aten && aten.getEffectsAttr())
    return true;
  return isa<CotangentOp, ReceiveOp>(op) || op->hasAttr("stream") ||
         llvm::any_of(op->getOperands(), hasLayout);
}

/// Makes `value` the same on all ranks with one `Collective` for each axis. The
/// inner axis goes first: it is the one that state may be split over.
template <typename Collective>
Value unify(Builder &builder, Value value, MeshAttr mesh) {
  for (const MeshAxis &axis : llvm::reverse(mesh.getDataAxes()))
    value = builder.collective<Collective>(
        value, axis.name,
        typeOf(value).withAxis({axis.name, LayoutKind::Replicated}));
  return value;
}

void averageGradients(AccumulateOp accumulate, MeshAttr mesh) {
  Builder builder(accumulate);
  Value own = accumulate.getValue();
  own = DeferOp::create(builder, own.getType(), accumulate.getTarget(), own);
  accumulate.getValueMutable().set(unify<AllReduceOp>(builder, own, mesh));
  accumulate.setScale(
      APFloat(1.0 / static_cast<double>(mesh.getNumDataRanks())));
}

/// Gives updated buffers the values of rank 0, as DDP does, with one message
/// for each element type. Even a count of rows differs from rank to rank.
void replicateBuffers(FuncOp function, MeshAttr mesh) {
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
    Value all = unify<ReplicateOp>(builder, builder.concat(pieces, 0), mesh);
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

LogicalResult distribute(FuncOp function, MeshAttr mesh) {
  for (Operation &op : *function.getBody()) {
    if (isa<CallOp, GradientOp, FusionOp>(op) ||
        op.hasTrait<trait::Collective>())
      return op.emitOpError("cannot be made data-parallel; that pass needs the "
                            "one-device IR that dsx-bucket-state leaves");
    if (isa<PackOp>(op))
      setLayout(op.getResult(0), mesh, LayoutKind::Partial);
    else if (differsByRank(&op))
      for (Value result : op.getResults())
        setLayout(result, mesh, LayoutKind::Varying);
  }
  for (AccumulateOp accumulate : function.getOps<AccumulateOp>())
    averageGradients(accumulate, mesh);
  replicateBuffers(function, mesh);
  return success();
}

struct DataParallelPass : impl::DataParallelBase<DataParallelPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (ranks <= 1)
      return;
    MeshAttr given = getMesh(module), mesh = makeMesh(given, ranks, shards);
    if (!given.getDataAxes().empty() && given != mesh) {
      emitError(module.getLoc()) << "the module is laid out for " << given
                                 << ", but the options ask for " << mesh;
      return signalPassFailure();
    }
    module->setAttr(meshAttrName, mesh);
    module->setAttr(keepsDeferredAttrName, UnitAttr::get(&getContext()));
    // The update sees no batch, and its types already say how its state lies.
    for (FuncOp function : module.getOps<FuncOp>())
      if (function.getSymName() != "update" &&
          failed(distribute(function, mesh)))
        return signalPassFailure();
  }
};

} // namespace
} // namespace dsx
