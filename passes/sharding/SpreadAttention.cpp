// Lets each rank's queries see all ranks' keys: in a ring, or as in Ulysses by
// trading a piece of the sequence for all of it in some heads.

#include "passes/Passes.h"
#include "passes/analysis/Liveness.h"
#include "passes/sharding/Pieces.h"
#include "passes/simplify/MaskStructure.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_SPREADATTENTION
#include "passes/Passes.h.inc"

namespace {

/// The queries, and the first keys of a block, that one step joins.
struct RingStep {
  Size source;
  Stretch queries;
  Size keys;
  bool causal;
};

/// In step i a rank has the keys of the rank i places before it, and attends to
/// that block. Every rank has an early stretch and a late one. So in causal
/// attention, all its queries see the early keys of a rank before it, and its
/// late queries see all keys of a rank after it: half a block either way, with
/// no mask. With segments or a window each step has the whole block, and the
/// kernels skip what is masked.
template <typename Op>
class Ring {
public:
  explicit Ring(Op op)
      : op(op), builder(op), queries(cast<SplitAttr>(op.getSpreadAttr()[0])),
        keys(cast<SplitAttr>(op.getSpreadAttr()[1])), place(keys.getOwnPlace()),
        wide(elementOf(op.getLse())), length(shapeOf(op.getQuery())[2]),
        block(builder.concat({op.getKey(), op.getValue()}, 3)) {
    if (op.hasSegments())
      segments = op.getMasking();
    else if (op.hasWindow())
      segments = {cutPiece(builder,
                           buildPlainSegments(builder, queries.getPeriod()),
                           queries, place),
                  buildPlainSegments(builder, keys.getPeriod())};
  }

  /// A softmax that takes its keys in turns: the outputs so far are summed with
  /// weights relative to the largest log-sum-exp.
  SmallVector<Value> forward() {
    Value top, total, sum;
    for (int64_t turn = 0; turn < keys.getRanks(); ++turn) {
      RingStep step = advance(turn);
      Value mask = getMask(step);
      Shape shape(shapeOf(op.getOutput()));
      shape[2] = step.queries.length;
      Operation *part =
          attend(step, {}, mask, {shape, Shape(ArrayRef(shape).drop_back())});
      shape.back() = 1;
      Value lse = builder.reshape(part->getResult(1), shape);
      lse = builder.map<SelectOp>(seesAnyKey(step, mask), lse,
                                  builder.scalar(-HUGE_VAL, lse));
      lse = builder.pad(lse, 2, step.queries.start, length, -HUGE_VAL);
      Value output = padQueries(part->getResult(0), step);
      Value next = builder.map<MaxOp>(
          lse, top ? top
                   : builder.scalar(std::numeric_limits<float>::lowest(), lse));
      auto weigh = [&](Value each) {
        return builder.map<ExpOp>(builder.map<SubOp>(each, next));
      };
      Value weight = weigh(lse), fade = top ? weigh(top) : nullptr;
      auto extend = [&](Value before, Value term) {
        return before
                   ? builder.map<AddOp>(builder.map<MulOp>(before, fade), term)
                   : term;
      };
      total = extend(total, weight);
      sum = extend(sum, builder.map<MulOp>(output, weight));
      top = next;
    }
    Value zero = builder.scalar(0, total),
          blind = builder.map<EqOp>(total, zero);
    Value output =
        builder.map<SelectOp>(blind, zero, builder.map<DivOp>(sum, total));
    Value lse = builder.map<SelectOp>(
        blind, zero, builder.map<AddOp>(top, builder.map<LogOp>(total)));
    return {builder.cast(output, elementOf(op.getOutput())),
            builder.reshape(lse, shapeOf(op.getLse()))};
  }

  /// The gradient of a block follows it around, and takes one more step home.
  SmallVector<Value> backward() {
    Value queryGrad, blockGrad, maskGrad;
    auto add = [&](Value &sum, Value term) {
      sum = sum ? builder.map<AddOp>(sum, term) : term;
    };
    for (int64_t turn = 0; turn < keys.getRanks(); ++turn) {
      RingStep step = advance(turn);
      auto given =
          llvm::map_to_vector(op->getOperands().take_front(3), [&](Value each) {
            return cutQueries(each, step);
          });
      Operation *part = attend(step, given, getMask(step), {});
      for (auto [result, operand] :
           llvm::zip(part->getResults(), part->getOperands().drop_front(3)))
        result.setType(typeOf(result).withShape(shapeOf(operand)));
      add(queryGrad, padQueries(part->getResult(0), step));
      Value both =
          builder.cast(builder.concat(part->getResults().slice(1, 2), 3), wide);
      if (blockGrad)
        blockGrad = rotate(blockGrad, step.source);
      add(blockGrad, builder.pad(both, 2, 0, shapeOf(block)[2]));
      if (part->getNumResults() == 4)
        add(maskGrad, padMask(part->getResult(3), step));
    }
    Type element = elementOf(op.getQuery());
    blockGrad = rotate(builder.cast(blockGrad, element), place);
    SmallVector<Value> results{builder.cast(queryGrad, element)};
    results.append(takeApart(blockGrad));
    if (maskGrad)
      results.push_back(maskGrad);
    return results;
  }

private:
  Value rotate(Value tensor, Size source) {
    TensorType type =
        typeOf(tensor).withShape(keys.getPiece(shapeOf(tensor), source));
    return RotateOp::create(builder, type, tensor, keys.getAxis());
  }

  RingStep advance(int64_t turn) {
    using Kind = Size::Kind;
    int64_t ranks = keys.getRanks();
    Size source =
        turn ? Size::apply(Kind::Mod, place + (ranks - turn), ranks) : place;
    if (turn)
      block = rotate(block, source);
    if (!turn || !op.getCausal() || !segments.empty())
      return {source, {0, length}, shapeOf(block)[2], op.getCausal()};
    // 1 if the keys come from a rank after this one, otherwise 0.
    Size after =
        Size::apply(Kind::Min, Size::apply(Kind::Max, turn - place, 0), 1);
    Size skipped = after * queries.getStretches(place)[0].length;
    SmallVector<Stretch> theirs = keys.getStretches(source);
    return {source,
            {skipped, length - skipped},
            theirs[0].length + after * theirs[1].length,
            false};
  }

  Value cutQueries(Value tensor, const RingStep &step) {
    return builder.slice(tensor, 2, step.queries.start, step.queries.length);
  }

  Value padQueries(Value tensor, const RingStep &step) {
    return builder.pad(builder.cast(tensor, wide), 2, step.queries.start,
                       length);
  }

  SmallVector<Value> takeApart(Value both) {
    Size width = shapeOf(op.getKey())[3];
    return {builder.slice(both, 3, 0, width),
            builder.slice(both, 3, width, shapeOf(op.getValue())[3])};
  }

  /// Whether the mask differs along its queries (2) or its keys (3).
  bool maskHas(size_t dim) {
    return shapeOf(op.getMask())[dim] == (dim == 2 ? length : keys.getPeriod());
  }

  Value getMask(const RingStep &step) {
    Value mask = op.getMask();
    if (mask && maskHas(2))
      mask = cutQueries(mask, step);
    if (mask && maskHas(3))
      mask =
          builder.slice(cutPiece(builder, mask, keys.withDim(3), step.source),
                        3, 0, step.keys);
    return mask;
  }

  Value padMask(Value grad, const RingStep &step) {
    if (maskHas(2))
      grad = builder.pad(grad, 2, step.queries.start, length);
    if (maskHas(3))
      grad = padPiece(builder, builder.pad(grad, 3, 0, shapeOf(block)[2]),
                      keys.withDim(3), step.source);
    return grad;
  }

  /// Under a dense mask, a query without keys has a log-sum-exp of 0, which
  /// must not count.
  Value seesAnyKey(const RingStep &step, Value mask) {
    Value any =
        builder.map<LtOp>(builder.integer(0), builder.integer(step.keys));
    if (!mask)
      return any;
    if (!elementOf(mask).isInteger(1))
      mask = builder.map<NeOp>(mask, builder.scalar(-HUGE_VAL, mask));
    Shape scores{1, 1, step.queries.length, step.keys};
    if (step.causal)
      mask =
          builder.map<AndOp>(mask, builder.map<LeOp>(builder.iota(scores, 3),
                                                     builder.iota(scores, 2)));
    Value seen =
        builder.reduce("max", builder.cast(mask, builder.getF32Type()), {3});
    return builder.map<AndOp>(any,
                              builder.map<LtOp>(builder.scalar(0, seen), seen));
  }

  Operation *attend(const RingStep &step, SmallVector<Value> operands,
                    Value mask, ArrayRef<Shape> shapes) {
    operands.push_back(cutQueries(op.getQuery(), step));
    operands.append(takeApart(builder.slice(block, 2, 0, step.keys)));
    if (mask)
      operands.push_back(mask);
    if (!segments.empty())
      operands.append(
          {segments[0], cutPiece(builder, segments[1], keys, step.source)});
    auto part = cast<Op>(cloneWith(builder, op, operands, shapes));
    part.removeSpreadAttr();
    part.setRing(std::is_same_v<Op, AttentionGradOp>);
    part.setCausal(step.causal);
    if (SizeAttr seen = op.getTypicalKeysAttr())
      part.setTypicalKeysAttr(SizeAttr::get(
          op.getContext(), ceilDiv(seen.getValue(), keys.getRanks())));
    auto locate = [&](size_t entry, SplitAttr split, Size at, Size skipped) {
      SmallVector<Stretch> own = split.getStretches(at);
      shiftOrigin(part, entry,
                  {own[0].start + skipped, own[0].length - skipped,
                   own[1].start - own[0].start - own[0].length});
    };
    locate(2, queries, place, step.queries.start);
    locate(5, keys, step.source, 0);
    return part;
  }

  Op op;
  Builder builder;
  SplitAttr queries, keys;
  Size place;
  Type wide;
  /// The rank's count of queries.
  Size length;
  /// The keys and the values at hand, side by side so that they travel as one.
  Value block;
  /// Of the rank's queries and of all keys, if attention has a structure.
  SmallVector<Value> segments;
};

/// The results of attention that is `spread` in a `ring`, built before it.
SmallVector<Value> buildRing(AttentionOp op) { return Ring(op).forward(); }
SmallVector<Value> buildRing(AttentionGradOp op) { return Ring(op).backward(); }

/// How often to repeat each key head, so that there are enough groups to share
/// the heads out as evenly as they can be.
int64_t chooseCopies(Size groups, Size each, int64_t ranks) {
  auto fix = [](Size size) { return size.evaluate([](int64_t) { return 1; }); };
  int64_t heads = each.getConstant().value_or(1), best = 1;
  auto getLoad = [&](int64_t copies) {
    return llvm::divideCeilSigned(fix(groups) * copies, ranks) *
           (heads / copies);
  };
  for (int64_t copies = 2; copies <= heads; ++copies)
    if (heads % copies == 0 && getLoad(copies) < getLoad(best))
      best = copies;
  return best;
}

template <typename Op>
class Ulysses {
public:
  /// `inner` has the outputs of attention as they were before their way back.
  Ulysses(Op op, DenseMap<Value, Value> &inner)
      : op(op), builder(op), inner(inner),
        queries(cast<SplitAttr>(op.getSpreadAttr()[0])),
        keys(cast<SplitAttr>(op.getSpreadAttr()[1])),
        groups(shapeOf(op.getKey())[1]),
        each(divideExactly(shapeOf(op.getQuery())[1], groups).value_or(1)),
        copies(chooseCopies(groups, each, keys.getRanks())),
        heads(SplitAttr::make(
            keys.getMeshAxis(), 1,
            {{groups * copies, divideExactly(each, copies).value_or(1)}})),
        keyHeads(
            SplitAttr::make(keys.getMeshAxis(), 1, {{groups * copies, 1}})) {}

  SmallVector<Value> build() {
    Size place = heads.getOwnPlace();
    size_t key = op.getKeyMutable().getOperandNumber();
    SmallVector<Value> operands;
    for (Value operand : op->getOperands().take_front(key))
      operands.push_back(inner.contains(operand)
                             ? inner[operand]
                             : trade(operand, queries, heads));
    for (Value operand : {op.getKey(), op.getValue()})
      operands.push_back(trade(repeat(operand), keys, keyHeads));
    Value mask = op.getMask();
    bool maskHasHeads = mask && shapeOf(mask)[1] == shapeOf(op.getQuery())[1];
    if (maskHasHeads)
      operands.push_back(cutPiece(builder, mask, heads, place));
    else
      llvm::append_range(operands, op.getMasking());

    auto local = cast<Op>(cloneWith(builder, op, operands, {}));
    local.removeSpreadAttr();
    shiftOrigin(local, 1, heads.getStretches(place).front().start);
    SmallVector<Value> results;
    for (auto [index, result] : llvm::enumerate(local->getResults())) {
      if (isa<AttentionOp>(op.getOperation())) {
        result.setType(typeOf(result).withShape(
            heads.getPiece(queries.getWhole(shapeOf(result)), place)));
        results.push_back(trade(result, heads, queries));
        inner[results.back()] = result;
        continue;
      }
      result.setType(
          typeOf(result).withShape(shapeOf(operands[key - 1 + index])));
      if (index == 0)
        results.push_back(trade(result, heads, queries));
      else if (index < 3)
        results.push_back(addCopies(trade(result, keyHeads, keys)));
      else
        results.push_back(maskHasHeads ? padPiece(builder, result, heads, place)
                                       : result);
    }
    return results;
  }

private:
  Value trade(Value tensor, SplitAttr from, SplitAttr to) {
    return reshard(builder, tensor, from.getAxis(), {from}, {to});
  }

  Value repeat(Value tensor) {
    ArrayRef<Size> s = shapeOf(tensor);
    Value once = builder.reshape(tensor, {s[0], groups, 1, s[2], s[3]});
    return builder.reshape(
        builder.broadcast(once, {s[0], groups, copies, s[2], s[3]}),
        {s[0], groups * copies, s[2], s[3]});
  }

  Value addCopies(Value grad) {
    ArrayRef<Size> s = shapeOf(grad);
    Value apart = builder.reshape(grad, {s[0], groups, copies, s[2], s[3]});
    return builder.reshape(builder.reduce("sum", apart, {2}),
                           {s[0], groups, s[2], s[3]});
  }

  Op op;
  Builder builder;
  DenseMap<Value, Value> &inner;
  SplitAttr queries, keys;
  Size groups, each;
  int64_t copies;
  SplitAttr heads, keyHeads;
};

struct SpreadAttentionPass : impl::SpreadAttentionBase<SpreadAttentionPass> {
  void runOnOperation() override {
    for (FuncOp function : getOperation().getOps<FuncOp>()) {
      DenseMap<Value, Value> inner;
      auto spread = [&](auto op) {
        if (!op.getSpreadAttr())
          return;
        op->replaceAllUsesWith(op.getRing() ? buildRing(op)
                                            : Ulysses(op, inner).build());
        op.erase();
      };
      llvm::for_each(llvm::to_vector(function.getOps<AttentionOp>()), spread);
      llvm::for_each(llvm::to_vector(function.getOps<AttentionGradOp>()),
                     spread);
      eraseDeadOps(function);
    }
  }
};

} // namespace
} // namespace dsx
