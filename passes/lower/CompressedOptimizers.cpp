// The 1-bit optimizers, QAdam and decentralized averaging as ordinary ops and
// collectives. All the maths is done on blocks, so that it fuses with the
// codec.

#include "passes/compress/Codec.h"
#include "passes/lower/Update.h"

using namespace mlir;

namespace dsx {
namespace {

class FrozenStep {
public:
  FrozenStep(Builder &builder, FrozenStepOp op)
      : builder(builder), op(op), update(builder, op),
        codec(op.getRule() == "qadam" ? Codec::Kind::Int8 : Codec::Kind::Sign),
        weight(cut(op.getWeight())),
        grad(cut(op.getGrad()) * Term{&builder, op.getScale()}.like(weight)),
        rate(update.settings[0].like(weight)), beta1(update.settings[1]),
        beta2(update.settings[2]), epsilon(update.settings[3].like(weight)),
        decay(update.settings[4].like(weight)) {}

  SmallVector<Value> expand() {
    StringRef rule = op.getRule();
    Term first = state(First);
    if (rule == "gradient")
      first = first.blend(mask(average(grad)), beta1);
    else
      first = mask(
          first.blend(rule == "qadam" ? grad + decay * weight : grad, beta1));
    if (rule == "adam" || rule == "qadam" || rule == "lamb")
      first = mask(average(first));
    set(First, first);

    if (rule == "qadam")
      weight = weight - correctedStep(first);
    else if (rule == "lamb")
      weight = weight - trustedStep(first);
    else
      weight = weight - rate * (first / spread(state(Second)) + decay * weight);
    if (rule == "sync")
      synchronize();
    results.front() = join(weight, op.getWeight());
    return results;
  }

private:
  /// Indices of state. The last rules share none beyond the errors.
  enum State : uint8_t {
    First,
    Second,
    OwnError,
    SharedError,
    Anchor,
    LiveSecond = Anchor,
    Trust,
    Factor
  };

  Term cut(Value flat) const {
    return {&builder, codec.cut(builder, builder.own(flat),
                                op.getWidthAttr().getInt(), update.element)};
  }
  Value join(Term blocks, Value like) const {
    return builder.reinterpret(
        Codec::join(builder, blocks.value, shapeOf(like)[0], elementOf(like)),
        typeOf(like));
  }
  Term state(State index) const { return cut(op.getState()[index]); }
  void set(State index, Term blocks) {
    results[1 + index] = join(blocks, op.getState()[index]);
  }

  Term spread(Term second) const { return second.map<SqrtOp>() + epsilon; }
  /// A sign cannot say zero, and with no second moment nothing damps the noise.
  Term mask(Term term) const {
    return state(Second).ifPositive(term, term.number(0));
  }

  /// The message for `blocks`, with what earlier ones left out.
  Value encode(Term blocks, State error) {
    Type real = builder.getF32Type();
    if (op.getRule() == "qadam")
      return codec.encode(builder, blocks.to(real).value);
    blocks = blocks.like(weight) + state(error);
    Value narrow = blocks.to(real).value;
    Term lost =
        blocks - Term{&builder, codec.round(builder, narrow)}.like(blocks);
    set(error, lost);
    return codec.encode(builder, narrow);
  }

  /// Each rank averages its share of the blocks, and all decode the same bytes.
  Term average(Term own) {
    StringAttr axis = op.getAxisAttr();
    if (!axis)
      return own;
    int64_t ranks = op.countRanks();
    Size share = op.countOwnBlocks();
    NamedAttribute label("label",
                         builder.getStringAttr("the optimizer's step"));
    Value message = builder.pad(encode(own, OwnError), 0, 0, share * ranks);
    Size bytes = shapeOf(message).back();
    message = builder.reshape(message, {ranks, share, bytes});
    message =
        builder.collective<AllToAllOp>(message, axis, typeOf(message), label);
    Value terms = codec.decode(builder, message);
    Term sum{&builder, builder.reshape(builder.reduce("sum", terms, {0}),
                                       shapeOf(terms).drop_front())};
    message = encode(sum / sum.number(static_cast<double>(ranks)), SharedError);
    message = builder.collective<AllGatherOp>(
        builder.relay(message, {axis, LayoutKind::Split}), axis,
        typeOf(message).withShape({share * ranks, bytes}), label);
    message = builder.slice(message, 0, 0, shapeOf(own.value)[0]);
    return Term{&builder, codec.decode(builder, message)}.like(own);
  }

  Term correctedStep(Term first) const {
    Term step = update.settings[5];
    Term size = update.settings[0] / beta1.map<PowOp>(step).complement();
    Term correction = beta2.map<PowOp>(step).complement().map<RsqrtOp>();
    return size.like(first) * first /
           (state(Second).map<SqrtOp>() * correction.like(first) + epsilon);
  }

  /// The trust ratio of the warm-up, times a factor for how far the second
  /// moment has moved since.
  Term trustedStep(Term first) {
    Term seen = (first - state(First) * beta1.like(first)) /
                beta1.complement().like(first);
    Term live = state(LiveSecond).blend(seen * seen, beta2);
    set(LiveSecond, live);
    Term frozen = spread(state(Second)), plain = first / frozen;
    Term direction = plain + decay * weight;
    Term factor = update.reduceAll("max", mask(frozen / spread(live)));
    Term length = update.reduceAll("sum", direction * direction);
    Term part = (update.reduceAll("sum", plain * plain) / length).map<SqrtOp>();
    part = length.ifPositive(part.map<MinOp>(part.number(1)), part.number(1));
    factor = (factor * part + part.complement())
                 .clamp(update.settings[6], update.settings[7]);
    Term last = own(Factor), change = update.settings[8].like(last);
    factor = factor.clamp(last * change.complement(), last + last * change);
    Value kept = op.getState()[Factor];
    results[1 + Factor] =
        builder.reinterpret(factor.to(elementOf(kept)).value, typeOf(kept));
    return rate * own(Trust) * factor * direction;
  }

  Term own(State index) const {
    return Term{&builder, builder.own(op.getState()[index])}.like(weight);
  }

  /// Puts the mean of the ranks' local updates since the last time in place of
  /// each's own.
  void synchronize() {
    Term anchor = state(Anchor), scale = spread(state(Second));
    Term moved = average(mask((weight - anchor) * scale));
    weight = state(Second).ifPositive(anchor + moved / scale, weight);
    Term rates = update.settings[6].like(moved);
    set(First,
        rates.ifPositive(mask(moved.map<NegOp>() / rates), moved.number(0)));
    set(Anchor, weight);
  }

  Builder &builder;
  mutable FrozenStepOp op;
  Update update;
  Codec codec;
  Term weight, grad, rate, beta1, beta2, epsilon, decay;
  /// The weight and the state, as they were until they are set.
  SmallVector<Value> results = llvm::to_vector(llvm::concat<Value>(
      op->getOperands().slice(2, 1), op->getOperands().drop_front(4)));
};

} // namespace

SmallVector<Value> expand(Builder &builder, FrozenStepOp op) {
  return FrozenStep(builder, op).expand();
}

SmallVector<Value> expand(Builder &builder, AverageOp op) {
  StringAttr axis = op.getAxisAttr();
  Value input = op.getInput(), peer = op.getPeer();
  NamedAttribute label("label", builder.getStringAttr("an average"));
  Value own =
      builder.reshape(builder.own(input), {1, typeOf(input).getNumElements()});
  Term mean = Term{&builder, own}.to(computeType(input));
  if (peer) {
    auto start = AllToAllOp::create(
        builder, TokenType::get(op.getContext(), typeOf(own)), own, axis);
    start.getCountsMutable().assign({peer, peer, peer});
    start->setAttr(label.getName(), label.getValue());
    Term other{&builder, WaitOp::create(builder, typeOf(own), start)};
    mean = (mean + other.like(mean)) * mean.number(0.5);
  } else {
    mean =
        mean / mean.number(static_cast<double>(getMesh(op).getAxisSize(axis)));
    mean.value = builder.collective<AllReduceOp>(
        builder.relay(mean.value, {axis, LayoutKind::Partial}), axis,
        typeOf(mean.value), label);
  }
  return {builder.reinterpret(
      builder.reshape(mean.to(elementOf(input)).value, shapeOf(input)),
      op.getType())};
}

} // namespace dsx
