// Verifiers of the ops in NetworkOps.td.

#include "dialect/Ops.h"

using namespace mlir;

namespace dsx {
namespace {

LogicalResult expectFloats(Operation *op, StringRef what, Value value,
                           int64_t rank) {
  if (!isa<FloatType>(elementOf(value)))
    return op->emitOpError() << "needs floating-point " << what << ", not "
                             << describe(value.getType());
  return expectRank(op, what, value, rank);
}

LogicalResult verifyLookup(Operation *op, Value table, Value indices,
                           Value rows) {
  if (failed(expectRank(op, "a table", table, 2)))
    return failure();
  Shape shape(shapeOf(indices));
  if (failed(expectTensor(op, "indices", indices, shape,
                          IntegerType::get(op->getContext(), 64))))
    return failure();
  shape.push_back(shapeOf(table)[1]);
  return expectTensor(op, "rows", rows, shape, elementOf(table));
}

/// `scores` has the lengths that the segments must have.
template <typename Op>
LogicalResult verifyStructure(Op op, ArrayRef<Size> scores) {
  if (op.getMasking().size() > 2)
    return op.emitOpError(
        "takes one mask, or the segments of queries and keys");
  if (op.getMask() && (op.hasWindow() || op.getSoftcap()))
    return op.emitOpError("cannot have a window or a softcap with a mask");
  if (op.getBlindAverages() && (!op.hasSegments() || op.getRing()))
    return op.emitOpError("can average only with segments, and in no ring");
  if (op.getCausal() && op.getWindowRight())
    return op.emitOpError("cannot be causal and have a window to the right");
  for (IntegerAttr side : {op.getWindowLeftAttr(), op.getWindowRightAttr()})
    if (side && side.getInt() < 0)
      return op.emitOpError("cannot have a negative window");
  if (FloatAttr cap = op.getSoftcapAttr(); cap && !(cap.getValueAsDouble() > 0))
    return op.emitOpError("needs a softcap above 0");
  if (!op.hasSegments())
    return success();
  for (auto [side, segments] : llvm::enumerate(op.getMasking())) {
    if (failed(expectRank(op, "segments", segments, 4)))
      return failure();
    Size rows = shapeOf(segments)[0] == 1 ? 1 : scores[0];
    Size columns = shapeOf(op.getMasking()[0])[3];
    if (columns.getConstant().value_or(0) < 2)
      return op.emitOpError("needs segments of at least two columns");
    if (failed(expectTensor(op, "segments", segments,
                            {rows, 1, scores[2 + side], columns},
                            IntegerType::get(op.getContext(), 64))))
      return failure();
  }
  return success();
}

/// What the forward and the backward of attention have in common.
template <typename Op>
LogicalResult verifyAttention(Op op) {
  if (failed(expectFloats(op, "a query", op.getQuery(), 4)) ||
      failed(expectRank(op, "a key", op.getKey(), 4)) ||
      failed(expectRank(op, "a value", op.getValue(), 4)))
    return failure();
  ArrayRef<Size> query = shapeOf(op.getQuery());
  Size batch = query[0], heads = query[1], queries = query[2];
  Size groups = shapeOf(op.getKey())[1], keys = shapeOf(op.getKey())[2];
  Size width = shapeOf(op.getValue())[3];
  Type element = elementOf(op.getQuery());
  if (groups != heads && !divideExactly(heads, groups))
    return op.emitOpError() << "cannot share " << groups.str()
                            << " key heads among " << heads.str() << " heads";
  Shape scores{batch, heads, queries, keys};
  if (ArrayAttr spread = op.getSpreadAttr()) {
    if (spread.size() != 2)
      return op.emitOpError("needs a split for the queries and for the keys");
    for (auto [index, entry] : llvm::enumerate(spread)) {
      auto split = cast<SplitAttr>(entry);
      if (split.getDim() != 2 || split.getRepeats() != 1 ||
          split.getSegments().size() != (op.getRing() ? 2 : 1))
        return op.emitOpError("cannot be spread as ") << split;
      if (index == 1 || !op.getRing())
        scores[2 + index] = split.getPeriod();
    }
  }
  if (ArrayAttr origin = op.getOriginAttr(); origin && origin.size() != 8)
    return op.emitOpError("needs an origin of eight sizes");
  if (failed(verifyStructure(op, scores)))
    return failure();
  if (Value mask = op.getMask()) {
    if (failed(expectRank(op, "a mask", mask, 4)))
      return failure();
    if (!broadcastsTo(shapeOf(mask), scores) ||
        (elementOf(mask) != element && !elementOf(mask).isInteger(1) &&
         !elementOf(mask).isF32()))
      return op.emitOpError("cannot apply a mask of type ")
             << describe(mask.getType());
  }
  if (FloatAttr dropout = op.getDropoutAttr()) {
    double share = dropout.getValueAsDouble();
    if (!(share >= 0 && share <= 1) || !op.getStream())
      return op.emitOpError("needs a dropout from 0 to 1, with a stream");
  }
  Type wide = element.isF64() ? element : Float32Type::get(op.getContext());
  return failure(
      failed(expectTensor(op, "a key", op.getKey(),
                          {batch, groups, keys, query[3]}, element)) ||
      failed(expectTensor(op, "a value", op.getValue(),
                          {batch, groups, keys, width}, element)) ||
      failed(expectTensor(op, "an output", op.getOutput(),
                          {batch, heads, queries, width}, element)) ||
      failed(expectTensor(op, "a log-sum-exp", op.getLse(),
                          {batch, heads, queries}, wide)));
}

/// `perRow` has one number for each row of the logits.
template <typename Op>
LogicalResult verifyCrossEntropy(Op op, Value perRow) {
  if (failed(expectFloats(op, "logits", op.getLogits(), 2)) ||
      failed(expectFloats(op, "a log-sum-exp", op.getLse(), 1)) ||
      failed(expectFloats(op, "a loss", perRow, 1)))
    return failure();
  Size rows = shapeOf(op.getLogits())[0];
  return failure(
      failed(expectTensor(op, "targets", op.getTargets(), {rows},
                          IntegerType::get(op.getContext(), 64))) ||
      failed(expectTensor(op, "a loss", perRow, {rows}, elementOf(perRow))) ||
      failed(expectTensor(op, "a log-sum-exp", op.getLse(), {rows},
                          elementOf(op.getLse()))));
}

LogicalResult verifyArgument(AtenOp op, Attribute argument, int depth) {
  if (auto list = dyn_cast<ArrayAttr>(argument); list && depth < 3)
    return failure(llvm::any_of(list, [&](Attribute item) {
      return failed(verifyArgument(op, item, depth + 1));
    }));
  if (auto operand = dyn_cast<OperandAttr>(argument)) {
    if (operand.getIndex() < op.getNumOperands())
      return success();
    return op.emitOpError("has no operand ") << operand.getIndex();
  }
  if (auto number = dyn_cast<IntegerAttr>(argument))
    if (number.getType().isSignlessInteger(64) || isa<BoolAttr>(argument))
      return success();
  if (isa<UnitAttr, FloatAttr, StringAttr, SizeAttr, TypeAttr>(argument))
    return success();
  return op.emitOpError("cannot pass ") << argument;
}

} // namespace

LogicalResult MatmulOp::verify() {
  int64_t rank = getLhs().getType().getRank() == 3 ? 3 : 2;
  if (failed(expectRank(*this, "a left operand", getLhs(), rank)) ||
      failed(expectRank(*this, "a right operand", getRhs(), rank)))
    return failure();
  Type element = elementOf(getLhs());
  Shape result(shapeOf(getLhs()));
  result.back() = shapeOf(getRhs()).back();
  Shape rhs = result;
  rhs[rank - 2] = shapeOf(getLhs()).back();
  bool widens =
      rank == 2 && element.isBF16() && getType().getElementType().isF32();
  Type sums = widens ? getType().getElementType() : element;
  if (Value addend = getAddend();
      addend &&
      (!broadcastsTo(shapeOf(addend), result) || elementOf(addend) != sums))
    return emitOpError() << "cannot add " << describe(addend.getType())
                         << " to " << describe(getType());
  return failure(
      failed(expectTensor(*this, "a right operand", getRhs(), rhs, element)) ||
      failed(expectTensor(*this, "a result", getResult(), result, sums)));
}

LogicalResult EmbeddingOp::verify() {
  return verifyLookup(*this, getTable(), getIndices(), getResult());
}

LogicalResult EmbeddingGradOp::verify() {
  if (getBase() && failed(expectLike(*this, "a base", getBase(), getType())))
    return failure();
  return verifyLookup(*this, getResult(), getIndices(), getGrad());
}

LogicalResult AttentionOp::verify() { return verifyAttention(*this); }

LogicalResult AttentionGradOp::verify() {
  if (getMaskGrad() && !getMask())
    return emitOpError("has a gradient for a mask, but no mask");
  if (failed(verifyAttention(*this)) ||
      failed(expectLike(*this, "a gradient", getGrad(), getOutput().getType())))
    return failure();
  // The results follow the order of query, key, value and mask.
  for (auto [result, operand] :
       llvm::zip(getResults(), getOperands().drop_front(3)))
    if (failed(expectLike(*this, "a result", result, typeOf(operand))))
      return failure();
  return success();
}

LogicalResult CrossEntropyOp::verify() {
  return verifyCrossEntropy(*this, getLoss());
}

LogicalResult CrossEntropyGradOp::verify() {
  return failure(failed(verifyCrossEntropy(*this, getGrad())) ||
                 failed(expectLike(*this, "a result", getResult(),
                                   getLogits().getType())));
}

static bool isFactor(AtenOp op, ArrayRef<int64_t> dims) {
  auto ports =
      llvm::to_vector(llvm::concat<Value>(op->getOperands(), op->getResults()));
  if (dims.size() != ports.size())
    return false;
  Shape lengths;
  for (auto [index, port, dim] : llvm::enumerate(ports, dims)) {
    bool isResult = index >= op.getNumOperands();
    if (dim >= typeOf(port).getRank() || dim < (isResult ? -2 : -1) ||
        (isResult && dim == -1))
      return false;
    if (dim >= 0)
      lengths.push_back(shapeOf(port)[dim]);
  }
  return llvm::all_equal(lengths);
}

LogicalResult AtenOp::verify() {
  if (ArrayAttr factors = getFactorsAttr())
    for (auto factor : factors.getAsRange<DenseI64ArrayAttr>())
      if (!isFactor(*this, factor))
        return emitOpError("cannot be split along ") << factor;
  if (!getOp().contains("::"))
    return emitOpError("needs an op named as in \"aten::cumsum\"");
  for (int64_t index : getWrites().value_or(ArrayRef<int64_t>()))
    if (index < 0 || index >= getNumOperands())
      return emitOpError("has no operand ") << index;
  if (std::optional<ArrayRef<int64_t>> picks = getPicks())
    if (picks->size() != getNumResults() ||
        llvm::any_of(*picks, [](int64_t pick) { return pick < 0; }))
      return emitOpError("needs one pick, not negative, for each result");
  return verifyArgument(*this, getArgs(), 0);
}

void AtenOp::getEffects(
    SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  if (getEffectsAttr())
    effects.emplace_back(MemoryEffects::Write::get());
}

} // namespace dsx
