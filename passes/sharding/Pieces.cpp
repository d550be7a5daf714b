// Nearly every op is itself on smaller tensors. The others must know where
// their piece lies.

#include "passes/sharding/Pieces.h"

using namespace mlir;

namespace dsx {
namespace {

/// With the split dimension as two: its repeats, and `period`.
Value unfold(Builder &builder, Value tensor, SplitAttr split, Size period) {
  Shape shape(shapeOf(tensor));
  shape[split.getDim()] = period;
  if (split.getRepeats() != 1)
    shape.insert(shape.begin() + split.getDim(), split.getRepeats());
  return builder.reshape(tensor, shape);
}

int64_t findUnfoldedDim(SplitAttr split) {
  return split.getDim() + (split.getRepeats() == 1 ? 0 : 1);
}

Value join(Builder &builder, ArrayRef<Value> parts, int64_t dim) {
  return parts.size() == 1 ? parts.front() : builder.concat(parts, dim);
}

/// Where a slice of whole segments starts in a rank's piece.
Size findOwnStart(SplitAttr split, Size start, Size place) {
  Size at = 0, own = 0;
  for (const Segment &segment : unrollSegments(split)) {
    if (at == start)
      break;
    at = at + segment.count * segment.granule;
    own = own +
          SplitAttr::make(split.getMeshAxis(), 0, segment).getOwnPeriod(place);
  }
  return own;
}

void localizeAttention(Operation *local, const OpSharding &sharding,
                       Size place) {
  size_t query = isa<AttentionGradOp>(local) ? 3 : 0;
  SplitAttr split = sharding.ports[query].split;
  if (sharding.spread == OpSharding::Spread::None)
    return shiftOrigin(local, split.getDim(),
                       split.getStretches(place).front().start);
  mlir::Builder builder(local);
  local->setAttr(
      "spread", builder.getArrayAttr({split, sharding.ports[query + 1].split}));
  if (sharding.spread == OpSharding::Spread::Ring)
    local->setAttr("ring", builder.getUnitAttr());
}

/// A split of its repeats leaves fewer of them.
void localizeReshard(ReshardOp local, SplitAttr across, Size place) {
  auto shrink = [&](SplitAttr split) {
    if (!split || split.getDim() != across.getDim())
      return split;
    Size all = across.getRepeats() * across.getPeriod();
    Size own = across.withDim(0).getPiece(all, place).front();
    return SplitAttr::make(
        split.getMeshAxis(), split.getDim(), split.getSegments(),
        divideExactly(own * split.getRepeats(), all).value_or(0));
  };
  local.setFromAttr(shrink(local.getFromAttr()));
  local.setToAttr(shrink(local.getToAttr()));
}

} // namespace

Value cutPiece(Builder &builder, Value whole, SplitAttr split, Size place) {
  Value rows = unfold(builder, whole, split, split.getPeriod());
  int64_t dim = findUnfoldedDim(split);
  SmallVector<Value> parts;
  for (auto [start, length] : split.getStretches(place))
    parts.push_back(builder.slice(rows, dim, start, length));
  return builder.reshape(join(builder, parts, dim),
                         split.getPiece(shapeOf(whole), place));
}

Value joinPieces(Builder &builder, ArrayRef<Value> pieces, SplitAttr split) {
  int64_t dim = findUnfoldedDim(split), ranks = split.getRanks();
  SmallVector<Value> parts;
  Shape taken(ranks);
  for (auto [index, segment] : llvm::enumerate(split.getSegments())) {
    for (int64_t turn = 0; turn < ranks; ++turn) {
      int64_t place = segment.reversed ? ranks - 1 - turn : turn;
      Size length = split.getStretches(place)[index].length;
      Value rows =
          unfold(builder, pieces[place], split, split.getOwnPeriod(place));
      parts.push_back(builder.slice(rows, dim, taken[place], length));
      taken[place] = taken[place] + length;
    }
  }
  return builder.reshape(join(builder, parts, dim),
                         split.getWhole(shapeOf(pieces.front())));
}

Value padPiece(Builder &builder, Value piece, SplitAttr split, Size place) {
  SmallVector<Stretch> stretches = split.getStretches(place);
  Value rows = unfold(builder, piece, split, split.getOwnPeriod(place));
  int64_t dim = findUnfoldedDim(split);
  SmallVector<Value> parts;
  Size own = 0, before = 0;
  for (auto [stretch, segment] : llvm::zip(stretches, split.getSegments())) {
    Size length = segment.count * segment.granule;
    parts.push_back(builder.pad(builder.slice(rows, dim, own, stretch.length),
                                dim, stretch.start - before, length));
    own = own + stretch.length;
    before = before + length;
  }
  return builder.reshape(join(builder, parts, dim),
                         split.getWhole(shapeOf(piece)));
}

Value reshard(Builder &builder, Value input, StringAttr axis,
              TensorSharding from, TensorSharding to) {
  Shape shape(shapeOf(input));
  if (from.split)
    shape = from.split.getWhole(shape);
  if (to.split)
    shape = to.split.getPiece(shape, to.split.getOwnPlace());
  TensorType type = typeOf(input).withShape(shape).withAxis(
      {axis, to.split ? LayoutKind::Varying : LayoutKind::Replicated});
  return ReshardOp::create(builder, type, input, axis, from.split, to.split,
                           from.partial ? builder.getUnitAttr() : nullptr);
}

Operation *cloneWith(Builder &builder, Operation *op, ValueRange operands,
                     ArrayRef<Shape> shapes) {
  Operation *copy = builder.clone(*op);
  copy->setOperands(operands);
  for (auto [result, shape] : llvm::zip(copy->getResults(), shapes))
    result.setType(typeOf(result).withShape(shape));
  return copy;
}

void shiftOrigin(Operation *attention, size_t first, ArrayRef<Size> shifts) {
  if (!attention->hasAttr("dropout"))
    return;
  MLIRContext *context = attention->getContext();
  SmallVector<Attribute> origin(8, SizeAttr::get(context, 0));
  if (auto before = attention->getAttrOfType<ArrayAttr>("origin"))
    origin.assign(before.getValue());
  for (auto [entry, shift] : llvm::zip(llvm::drop_begin(origin, first), shifts))
    entry = SizeAttr::get(context, cast<SizeAttr>(entry).getValue() + shift);
  attention->setAttr("origin", ArrayAttr::get(context, origin));
}

SmallVector<Value> localize(Builder &builder, Operation *op,
                            const OpSharding &sharding, ValueRange operands,
                            Size place) {
  if (splitsVocabulary(op, sharding))
    return localizeVocabulary(builder, op, sharding, operands, place);
  SmallVector<Shape> shapes;
  for (OpResult result : op->getResults()) {
    SplitAttr split = sharding.ofResult(result).split;
    shapes.push_back(split ? split.getPiece(shapeOf(result), place)
                           : Shape(shapeOf(result)));
  }
  Operation *local = cloneWith(builder, op, operands, shapes);
  SplitAttr split = sharding.ports.front().split;
  auto slice = dyn_cast<SliceOp>(local);
  if (slice && split && split.getDim() == slice.getDimAttr().getInt())
    slice.setStartAttr(
        SizeAttr::get(op->getContext(),
                      findOwnStart(split, slice.getStart().getValue(), place)));
  if (split && isa<AttentionOp, AttentionGradOp>(op))
    localizeAttention(local, sharding, place);
  if (auto move = dyn_cast<ReshardOp>(local); move && split)
    localizeReshard(move, split, place);
  return local->getResults();
}

} // namespace dsx
