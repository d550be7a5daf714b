// The checks that span several ops. Each op's own verifier has already run.

#include "dialect/Builder.h"
#include "passes/Passes.h"
#include "passes/verify/Buckets.h"

#include <map>

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_VERIFY
#include "passes/Passes.h.inc"

namespace {

/// The error for an op that would need the whole sum.
LogicalResult refusePending(Operation *op, StringAttr axis) {
  return op->emitOpError() << "uses a sum that is still pending over " << axis
                           << "; reduce it first";
}

/// For `sp` and `tp`, whose ranks compute parts of one result. Checks that each
/// pending sum is reduced exactly once, and that nothing made from a piece
/// passes for whole. Shapes check the pieces.
///
/// A sum stays pending through any op that is linear, and from stage to stage.
/// Only floats are held to that: counts of tokens are both terms and pieces.
class TermChecker {
public:
  TermChecker(Operation *op, StringAttr axis) : op(op), axis(axis) {}

  LogicalResult run(SymbolTable &symbols) {
    // Their contents are checked one by one, or taken on trust.
    if (isa<FusionOp, YieldOp, WaitOp, ReinterpretOp, SaveOp, SendOp, DeferOp>(
            op))
      return success();
    if (op->hasTrait<trait::Collective>())
      return checkCollective();
    if (auto pack = dyn_cast<PackOp>(op))
      return checkGradients(symbols.lookup<BucketOp>(pack.getTarget()));
    if (auto collect = dyn_cast<AccumulateLocalOp>(op))
      return checkGradients(symbols.lookup<BucketOp>(collect.getBucket()));
    return failure(failed(checkOperands()) || failed(checkResults()));
  }

private:
  bool lies(Value value, LayoutKind kind) const {
    auto type = dyn_cast<TensorType>(value.getType());
    return type && isa<FloatType>(type.getElementType()) &&
           type.getLayout(axis).kind == kind;
  }
  bool isTerm(Value value) const { return lies(value, LayoutKind::Partial); }
  bool isTermOrZero(Value value) const {
    return isTerm(value) || !isa<FloatType>(elementOf(value)) ||
           matchConstant(value) == 0;
  }
  bool has(ValueRange values, LayoutKind kind) const {
    return llvm::any_of(values, [&](Value v) { return lies(v, kind); });
  }

  LogicalResult checkCollective() {
    if (!op->hasAttr("activation") || op->getAttr("axis") != axis)
      return success();
    Value input = op->getOperand(0);
    if (!isa<AllReduceOp, ReduceScatterOp>(op))
      return isTerm(input) ? refusePending(op, axis) : success();
    if (!isTermOrZero(input))
      return op->emitOpError() << "adds up " << describe(input.getType())
                               << ", which is no pending sum over " << axis;
    return success();
  }

  LogicalResult checkGradients(BucketOp bucket) {
    for (Value gradient : op->getOperands()) {
      if (bucket.hasPieces(axis) && isTerm(gradient))
        return refusePending(op, axis);
      if (!bucket.hasPieces(axis) && !isTermOrZero(gradient))
        return op->emitOpError()
               << "gets " << describe(gradient.getType())
               << " for a bucket that is added up over " << axis;
    }
    return success();
  }

  /// Whether the op, applied to each rank's terms, gives those of its result.
  bool isLinearIn(OpOperand &operand) const {
    auto areTerms = [&](ValueRange values) {
      return llvm::all_of(values, [&](Value v) { return isTermOrZero(v); });
    };
    if (auto reduce = dyn_cast<ReduceOp>(op))
      return reduce.getKind() == "sum";
    if (isa<AddOp, SubOp, SelectOp>(op))
      return areTerms(op->getOperands());
    if (isa<MulOp>(op))
      return !isTerm(op->getOperand(1 - operand.getOperandNumber()));
    if (isa<DivOp>(op))
      return operand.getOperandNumber() == 0;
    if (isa<MatmulOp, EmbeddingGradOp, GroupedMatmulOp, GroupedMatmulGradOp>(
            op))
      return operand.getOperandNumber() == 2;
    return op->hasTrait<trait::View>() ||
           isa<NegOp, CastOp, ConcatOp, CombineOp, PartialSumsOp, TakeOp>(op);
  }

  LogicalResult checkOperands() {
    for (OpOperand &operand : op->getOpOperands())
      if (isTerm(operand.get()) && !isLinearIn(operand))
        return refusePending(op, axis);
    return success();
  }

  LogicalResult checkResults() {
    if (has(op->getOperands(), LayoutKind::Partial) &&
        !has(op->getResults(), LayoutKind::Partial))
      return refusePending(op, axis);
    if (has(op->getOperands(), LayoutKind::Varying) &&
        has(op->getResults(), LayoutKind::Replicated))
      return op->emitOpError() << "has an operand that varies over " << axis
                               << ", so its results cannot be replicated";
    return success();
  }

  Operation *op;
  StringAttr axis;
};

bool lies(Value value, StringAttr axis, LayoutKind kind) {
  auto type = dyn_cast<TensorType>(value.getType());
  return type && type.getLayout(axis).kind == kind;
}

/// Whether the op, applied to each rank's term, gives the terms of its result.
bool isLinear(Operation *op) {
  return op->hasTrait<trait::View>() ||
         isa<AddOp, SubOp, NegOp, CastOp, DeferOp>(op);
}

/// These have their layouts fixed by their own verifiers.
bool setsLayouts(Operation *op) {
  return op->hasTrait<trait::Collective>() ||
         isa<WaitOp, FusionOp, YieldOp, AccumulateOp, ReinterpretOp>(op);
}

LogicalResult verifyPending(Operation *op, StringAttr axis) {
  auto isTerm = [&](Value v) { return lies(v, axis, LayoutKind::Partial); };
  if (llvm::none_of(op->getOperands(), isTerm) || setsLayouts(op) ||
      (isLinear(op) && llvm::all_of(op->getOperands(), isTerm) &&
       llvm::all_of(op->getResults(), isTerm)))
    return success();
  return refusePending(op, axis);
}

LogicalResult verifyLayouts(Operation *op, StringAttr axis) {
  auto any = [&](ValueRange values, LayoutKind kind) {
    return llvm::any_of(values, [&](Value v) { return lies(v, axis, kind); });
  };
  auto all = [&](ValueRange values, LayoutKind kind) {
    return llvm::all_of(values, [&](Value v) { return lies(v, axis, kind); });
  };
  if (setsLayouts(op) || isa<PackOp, DeferredOp>(op))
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

/// A collective ends a pending sum along its own axis, and along no other.
LogicalResult verifyArrival(Operation *op, StringAttr axis) {
  TensorType sent = typeOf(op->getOperand(0));
  TensorType arrived = cast<TokenType>(op->getResult(0).getType()).getPayload();
  LayoutKind from = sent.getLayout(axis).kind;
  LayoutKind to = arrived.getLayout(axis).kind;
  bool stays = from == LayoutKind::Partial && op->getAttr("axis") != axis;
  if (isa<FloatType>(sent.getElementType()) &&
      stays != (to == LayoutKind::Partial) &&
      matchConstant(op->getOperand(0)) != 0)
    return op->emitOpError()
           << "cannot take " << describe(sent) << " to " << describe(arrived);
  return success();
}

/// Catches the wrong axes that the types of a collective would allow.
LogicalResult verifyAxis(Operation *op) {
  // An update may trade weights with any rank.
  if (op->getParentOfType<FuncOp>().getKind() == "update")
    return success();
  auto axis = op->getAttrOfType<StringAttr>("axis");
  auto exchange = dyn_cast<AllToAllOp>(op);
  bool fits = true;
  if (exchange && !exchange.getCounts().empty()) {
    fits = axis == expertAxis;
  } else if (op->hasAttr("activation")) {
    fits = isa<SendNextOp>(op) ? axis == sequenceAxis
                               : sharesBatch(axis) || axis == expertAxis;
  } else if (isa<ReplicateOp>(op)) {
    // Only activations are broadcast.
    fits = false;
  }
  return fits ? success() : op->emitOpError("cannot go along ") << axis;
}

/// The gradients that a rank has computed are one term of the bucket's.
LogicalResult verifyOwnTerm(Operation *op, SymbolTable &symbols) {
  auto bucket = symbols.lookup<BucketOp>(
      op->getAttrOfType<FlatSymbolRefAttr>("target").getAttr());
  SmallVector<StringAttr> axes = bucket.getSumAxes();
  if (isa<DeferredOp>(op) && bucket.getHolders().size() > 1)
    axes.push_back(StringAttr::get(op->getContext(), pipelineAxis));
  for (StringAttr axis : axes)
    if (!lies(op->getResult(0), axis, LayoutKind::Partial))
      return op->emitOpError("must yield a pending sum over ") << axis;
  return success();
}

LogicalResult verifyOp(Operation *op, MeshAttr mesh, SymbolTable &symbols) {
  if ((isa<PackOp, DeferredOp>(op) && failed(verifyOwnTerm(op, symbols))) ||
      (op->hasTrait<trait::Collective>() && failed(verifyAxis(op))))
    return failure();
  // ZeRO's axis may be several of the mesh's together.
  llvm::SmallDenseSet<StringAttr, 4> seen;
  for (Type operand : op->getOperandTypes())
    if (auto type = dyn_cast<TensorType>(operand))
      for (AxisLayout layout : type.getLayout())
        if (seen.insert(layout.axis).second && !sharesBatch(layout.axis) &&
            failed(verifyPending(op, layout.axis)))
          return failure();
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
    if (failed(sharesBatch(axis.name) ? TermChecker(op, axis.name).run(symbols)
                                      : verifyLayouts(op, axis.name)) ||
        (op->hasTrait<trait::Collective>() && op->hasAttr("activation") &&
         failed(verifyArrival(op, axis.name))))
      return failure();
  return success();
}

LogicalResult verifyAssignments(FuncOp function) {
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

/// Neither an activation buffer nor a message ends a pending sum, or starts
/// one.
LogicalResult verifyHandovers(ModuleOp module) {
  // By whether it is a message, the stage that keeps it, and its index.
  using Key = std::tuple<bool, int64_t, uint64_t>;
  auto identify = [](Operation &op, FuncOp function) {
    bool isMessage = isa<SendOp, ReceiveOp>(op);
    return Key(isMessage, isMessage ? 0 : function.getNumber().value_or(0),
               op.getAttrOfType<IntegerAttr>("index").getInt());
  };
  std::map<Key, Value> given;
  for (FuncOp function : module.getOps<FuncOp>())
    for (Operation &op : *function.getBody())
      if (isa<SaveOp, SendOp>(op))
        given[identify(op, function)] = op.getOperand(0);
  MeshAttr mesh = getMesh(module);
  for (FuncOp function : module.getOps<FuncOp>()) {
    for (Operation &op : *function.getBody()) {
      Value source =
          isa<SavedOp, ReceiveOp>(op) ? given[identify(op, function)] : nullptr;
      if (!source || matchConstant(source) == 0)
        continue;
      for (const MeshAxis &axis : mesh.getAxes())
        if (lies(source, axis.name, LayoutKind::Partial) !=
            lies(op.getResult(0), axis.name, LayoutKind::Partial))
          return op.emitOpError()
                 << "is given " << describe(source.getType()) << ", not "
                 << describe(op.getResult(0).getType());
    }
  }
  return success();
}

std::optional<int64_t> findMeasured(Operation *op) {
  for (Type type : op->getResultTypes())
    if (auto tensor = dyn_cast<TensorType>(type))
      if (std::optional<int64_t> index = tensor.findMeasured())
        return index;
  auto size = op->getAttrOfType<SizeAttr>("value");
  return size ? size.getValue().findMeasured() : std::nullopt;
}

/// No operand need tie an op to the `dsx.measure` of its size.
LogicalResult verifyMeasured(ModuleOp module) {
  DenseSet<int64_t> known;
  WalkResult walked = module.walk([&](Operation *op) -> WalkResult {
    if (auto measure = dyn_cast<MeasureOp>(op))
      known.insert(measure.getIndex());
    std::optional<int64_t> index = findMeasured(op);
    if (index && !known.contains(*index))
      return op->emitOpError()
             << "comes before the size " << *index << " is measured";
    return WalkResult::advance();
  });
  return failure(walked.wasInterrupted());
}

struct VerifyPass : impl::VerifyBase<VerifyPass> {
  void runOnOperation() override {
    MeshAttr mesh = getMesh(getOperation());
    SymbolTable symbols(getOperation());
    for (FuncOp function : getOperation().getOps<FuncOp>()) {
      WalkResult walked = function.walk([&](Operation *op) -> WalkResult {
        return verifyOp(op, mesh, symbols);
      });
      if (walked.wasInterrupted() ||
          failed(verifyBucketUses(function, symbols)) ||
          failed(verifyAssignments(function)))
        signalPassFailure();
    }
    if (failed(verifyHandovers(getOperation())) ||
        failed(verifyMeasured(getOperation())))
      signalPassFailure();
    markAllAnalysesPreserved();
  }
};

} // namespace
} // namespace dsx
