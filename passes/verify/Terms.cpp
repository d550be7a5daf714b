// A sum stays pending through any op that is linear, and from stage to stage.
// Only floats are held to that: counts of tokens are both terms and pieces.

#include "passes/verify/Terms.h"

#include "dialect/Builder.h"

using namespace mlir;

namespace dsx {
namespace {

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
           isa<NegOp, CastOp, ConcatOp, CombineOp>(op);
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

} // namespace

LogicalResult refusePending(Operation *op, StringAttr axis) {
  return op->emitOpError() << "uses a sum that is still pending over " << axis
                           << "; reduce it first";
}

LogicalResult verifyTerms(Operation *op, StringAttr axis,
                          SymbolTable &symbols) {
  return TermChecker(op, axis).run(symbols);
}

} // namespace dsx
