// The checks that span several ops. Each op's own verifier has already run.

#include "passes/Passes.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_VERIFY
#include "passes/Passes.h.inc"

namespace {

bool lies(Value value, StringAttr axis, LayoutKind kind) {
  auto type = dyn_cast<TensorType>(value.getType());
  return type && type.getLayout(axis).kind == kind;
}

/// Whether the op, applied to each rank's term, gives the terms of its result.
bool isLinear(Operation *op) {
  return op->hasTrait<trait::View>() ||
         isa<AddOp, SubOp, NegOp, CastOp, DeferOp>(op);
}

LogicalResult refusePending(Operation *op, StringAttr axis) {
  return op->emitOpError() << "uses a sum that is still pending over " << axis
                           << "; reduce it first";
}

LogicalResult verifyLayouts(Operation *op, StringAttr axis) {
  auto any = [&](ValueRange values, LayoutKind kind) {
    return llvm::any_of(values, [&](Value v) { return lies(v, axis, kind); });
  };
  auto all = [&](ValueRange values, LayoutKind kind) {
    return llvm::all_of(values, [&](Value v) { return lies(v, axis, kind); });
  };
  // These have their layouts fixed by their own verifiers.
  if (op->hasTrait<trait::Collective>() ||
      isa<WaitOp, FusionOp, YieldOp, AccumulateOp, ReinterpretOp>(op))
    return success();
  if (any(op->getOperands(), LayoutKind::Partial) &&
      !(isLinear(op) && all(op->getOperands(), LayoutKind::Partial) &&
        all(op->getResults(), LayoutKind::Partial)))
    return refusePending(op, axis);
  if (isa<PackOp, DeferredOp>(op))
    return success();
  if (any(op->getOperands(), LayoutKind::Varying) &&
      !all(op->getResults(), LayoutKind::Varying))
    return op->emitOpError() << "has an operand that varies over " << axis
                             << ", so its results must too";
  if (any(op->getOperands(), LayoutKind::Split) &&
      any(op->getResults(), LayoutKind::Replicated) && !isa<GradNormOp>(op))
    return op->emitOpError() << "has an operand that is split over " << axis
                             << ", so its results cannot be replicated";
  return success();
}

/// Along `sp` and `tp`, a sum stays pending through any op that is linear, and
/// from stage to stage. Pieces are checked by their shapes.
LogicalResult verifyTerms(Operation *op, StringAttr axis) {
  bool passes =
      op->hasTrait<trait::Collective>() ||
      isa<FusionOp, YieldOp, SaveOp, SendOp, PackOp, CollectOp, DeferOp>(op) ||
      isLinear(op) || isa<SelectOp, ConcatOp, CombineOp>(op);
  auto isTerm = [&](Value value) {
    return lies(value, axis, LayoutKind::Partial);
  };
  if (auto reduce = dyn_cast<ReduceOp>(op))
    passes = reduce.getKind() == "sum";
  else if (isa<MulOp>(op))
    passes = !llvm::all_of(op->getOperands(), isTerm);
  else if (isa<DivOp>(op))
    passes = !isTerm(op->getOperand(1));
  for (OpOperand &operand : op->getOpOperands()) {
    bool isAddend =
        isa<MatmulOp, EmbeddingGradOp, GroupedMatmulOp, GroupedMatmulGradOp>(
            op) &&
        operand.getOperandNumber() == 2;
    if (!passes && !isAddend && isTerm(operand.get()) &&
        isa<FloatType>(elementOf(operand.get())))
      return refusePending(op, axis);
  }
  return success();
}

LogicalResult verifyOp(Operation *op, MeshAttr mesh, SymbolTable &symbols) {
  if (isa<PackOp, DeferredOp>(op))
    for (StringAttr axis :
         symbols
             .lookup<BucketOp>(
                 op->getAttrOfType<FlatSymbolRefAttr>("target").getAttr())
             .getSumAxes())
      if (!lies(op->getResult(0), axis, LayoutKind::Partial))
        return op->emitOpError("must yield a pending sum over ") << axis;
  for (Value result : op->getResults()) {
    if (isa<TokenType>(result.getType()) &&
        !(result.hasOneUse() && isa<WaitOp>(*result.user_begin())))
      return op->emitOpError("must be awaited exactly once");
    if (auto type = dyn_cast<TensorType>(result.getType()))
      for (AxisLayout layout : type.getLayout())
        if (!mesh.getAxisSize(layout.axis))
          return op->emitOpError() << "names axis " << layout.axis
                                   << ", which the mesh does not have";
  }
  for (const MeshAxis &axis : mesh.getAxes())
    if (failed(sharesBatch(axis.name) ? verifyTerms(op, axis.name)
                                      : verifyLayouts(op, axis.name)))
      return failure();
  return success();
}

LogicalResult verifyState(FuncOp function, MeshAttr mesh) {
  DenseSet<StringRef> accumulated;
  int64_t ranks = function->getParentOp()->hasAttr(localGradientsAttrName)
                      ? 1
                      : mesh.getNumDataRanks();
  double average = 1.0 / static_cast<double>(ranks);
  for (AccumulateOp op : function.getOps<AccumulateOp>()) {
    if (!accumulated.insert(op.getTarget()).second)
      return op.emitOpError("adds to its bucket a second time");
    if (op.getScale().convertToDouble() != average)
      return op.emitOpError() << "must scale by 1/" << ranks;
  }
  for (PackOp op : function.getOps<PackOp>())
    if (!accumulated.contains(op.getTarget()))
      return op.emitOpError("packs gradients that are never accumulated");

  DenseMap<uint64_t, TensorType> shared;
  for (InputOp input : function.getOps<InputOp>())
    if (input.getShared())
      shared[input.getIndex()] = input.getType();
  for (AssignOp op : function.getOps<AssignOp>()) {
    TensorType type = shared.lookup(op.getIndex());
    if (type && type != op.getValue().getType() &&
        !op.getValue().getType().getLayout().empty())
      return op.emitOpError() << "writes " << describe(op.getValue().getType())
                              << " to a shared input of " << describe(type);
  }
  return success();
}

struct VerifyPass : impl::VerifyBase<VerifyPass> {
  void runOnOperation() override {
    MeshAttr mesh = getMesh(getOperation());
    SymbolTable symbols(getOperation());
    for (FuncOp function : getOperation().getOps<FuncOp>()) {
      WalkResult walked = function.walk([&](Operation *op) -> WalkResult {
        return verifyOp(op, mesh, symbols);
      });
      if (walked.wasInterrupted() || failed(verifyState(function, mesh)))
        signalPassFailure();
    }
    markAllAnalysesPreserved();
  }
};

} // namespace
} // namespace dsx
