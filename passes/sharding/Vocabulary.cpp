// A rank answers for its own words and gives zeros for the others. The loss
// exchanges three numbers for each row, never the logits.

#include "passes/lower/ExpandLosses.h"
#include "passes/sharding/Pieces.h"

using namespace mlir;

namespace dsx {
namespace {

/// The split of the op's vocabulary, or null.
SplitAttr findVocabulary(Operation *op, const OpSharding &sharding) {
  if (!isa<EmbeddingOp, EmbeddingGradOp, CrossEntropyOp, CrossEntropyGradOp>(
          op))
    return nullptr;
  bool isGrad = isa<EmbeddingGradOp, CrossEntropyGradOp>(op);
  SplitAttr split =
      (isGrad ? sharding.ports.back() : sharding.ports.front()).split;
  int64_t dim = isa<EmbeddingOp, EmbeddingGradOp>(op) ? 0 : 1;
  return split && split.getDim() == dim ? split : nullptr;
}

Value addDimension(Builder &builder, Value tensor) {
  Shape shape(shapeOf(tensor));
  shape.push_back(1);
  return builder.reshape(tensor, shape);
}

Value keepWhere(Builder &builder, Value condition, Value value) {
  return builder.map<SelectOp>(condition, value, builder.scalar(0, value));
}

Value isWithin(Builder &builder, Value indices, Stretch stretch) {
  return builder.map<AndOp>(
      builder.map<LeOp>(builder.integer(stretch.start), indices),
      builder.map<LtOp>(indices,
                        builder.integer(stretch.start + stretch.length)));
}

Value localizeLookup(Builder &builder, Operation *op, SplitAttr split,
                     SmallVector<Value> operands, Size place) {
  Stretch own = split.getStretches(place).front();
  Value indices = operands[1], isOwn = isWithin(builder, indices, own);
  // An index that no rank has stays out of range, and raises as it would have.
  Value foreign =
      builder.map<SelectOp>(isWithin(builder, indices, {0, split.getPeriod()}),
                            builder.integer(0), indices);
  operands[1] = builder.map<SelectOp>(
      isOwn, builder.map<SubOp>(indices, builder.integer(own.start)), foreign);
  Shape shape(shapeOf(op->getResult(0)));
  auto grad = dyn_cast<EmbeddingGradOp>(op);
  if (!grad) {
    Value rows = cloneWith(builder, op, operands, {shape})->getResult(0);
    rows.setType(typeOf(rows).withAxis({split.getAxis(), LayoutKind::Varying}));
    return keepWhere(builder, addDimension(builder, isOwn), rows);
  }
  if (IntegerAttr padding = grad.getPaddingAttr())
    isOwn = builder.map<AndOp>(
        isOwn, builder.map<NeOp>(indices, builder.integer(padding.getInt())));
  operands[0] = keepWhere(builder, addDimension(builder, isOwn), operands[0]);
  auto local = cast<EmbeddingGradOp>(
      cloneWith(builder, op, operands, {split.getPiece(shape, place)}));
  local.removePaddingAttr();
  return local;
}

/// The index of each of the rank's columns in the whole vocabulary.
Value numberWords(Builder &builder, SplitAttr split, Size place) {
  Size classes = split.getRepeats() * split.getPeriod();
  return cutPiece(builder, builder.iota({1, classes}, 1), split, place);
}

/// The operands of a loss. Vectors become columns.
struct Loss {
  Loss(Builder &builder, Operation *op, Value logits, Value vector,
       SplitAttr split)
      : scores(builder.cast(logits, elementOf(logits).isF64()
                                        ? elementOf(logits)
                                        : builder.getF32Type())),
        targets(addDimension(builder, vector)),
        counted(builder.map<NeOp>(
            targets, builder.integer(
                         op->getAttrOfType<IntegerAttr>("ignore").getInt()))),
        classes(split.getWhole(shapeOf(logits))[1]) {}

  Value scores, targets, counted;
  Size classes;
};

/// Zeros, from a lookup that raises for a target that is out of range.
Value checkTargets(Builder &builder, const Loss &loss) {
  TensorType type = typeOf(loss.scores);
  Value table =
      builder.broadcast(builder.scalar(0, loss.scores), {loss.classes, 1});
  Size rows = shapeOf(loss.scores)[0];
  Value indices =
      builder.reshape(keepWhere(builder, loss.counted, loss.targets), {rows});
  return EmbeddingOp::create(
      builder, deriveType(type.getElementType(), {rows, 1}, indices), table,
      indices);
}

SmallVector<Value> localizeLoss(Builder &builder, CrossEntropyOp op,
                                SplitAttr split, ValueRange operands,
                                Size place) {
  Loss loss(builder, op, operands[0], operands[1], split);
  Size rows = shapeOf(loss.scores)[0];
  // Finite even if the rank has no logits, or only hidden ones.
  Value largest = builder.map<MaxOp>(
      builder.reduce("max", loss.scores, {1}),
      builder.scalar(std::numeric_limits<float>::lowest(), loss.scores));
  Value sum = builder.reduce(
      "sum", builder.map<ExpOp>(builder.map<SubOp>(loss.scores, largest)), {1});
  Value isTarget =
      builder.map<EqOp>(numberWords(builder, split, place), loss.targets);
  Value picked =
      builder.reduce("sum", keepWhere(builder, isTarget, loss.scores), {1});

  Value own =
      builder.reshape(builder.concat({largest, sum, picked}, 1), {1, rows, 3});
  SplitAttr byRank =
      SplitAttr::make(split.getMeshAxis(), 0, {{split.getRanks(), 1}});
  Value all = reshard(builder, own, split.getAxis(), {byRank}, {});
  auto column = [&](int64_t index) { return builder.slice(all, 2, index, 1); };
  Value tops = column(0), top = builder.reduce("max", tops, {0});
  Value shares = builder.map<MulOp>(
      column(1), builder.map<ExpOp>(builder.map<SubOp>(tops, top)));
  Value logSum = builder.map<LogOp>(builder.reduce("sum", shares, {0}));
  Value margin = builder.map<SubOp>(top, builder.reduce("sum", column(2), {0}));
  Value value = builder.map<AddOp>(
      keepWhere(builder, loss.counted, builder.map<AddOp>(margin, logSum)),
      checkTargets(builder, loss));
  auto finish = [&](Value result, Value like) {
    return builder.reshape(builder.cast(result, elementOf(like)), {rows});
  };
  return {finish(value, op.getLoss()),
          finish(builder.map<AddOp>(top, logSum), op.getLse())};
}

} // namespace

bool splitsVocabulary(Operation *op, const OpSharding &sharding) {
  return findVocabulary(op, sharding) != nullptr;
}

SmallVector<Value> localizeVocabulary(Builder &builder, Operation *op,
                                      const OpSharding &sharding,
                                      ValueRange operands, Size place) {
  SplitAttr split = findVocabulary(op, sharding);
  if (auto loss = dyn_cast<CrossEntropyOp>(op))
    return localizeLoss(builder, loss, split, operands, place);
  if (auto grad = dyn_cast<CrossEntropyGradOp>(op))
    return {buildLossGradient(builder, {operands, grad},
                              numberWords(builder, split, place))};
  return {localizeLookup(builder, op, split, operands, place)};
}

} // namespace dsx
