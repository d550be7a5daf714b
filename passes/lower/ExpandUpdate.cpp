// Writes the gradient norm, clipping and the optimizers as elementwise ops and
// reductions, with the formulas of torch.optim.

#include "passes/Passes.h"
#include "passes/lower/Update.h"
#include "passes/reproducible/FixedPointNorm.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_EXPANDUPDATE
#include "passes/Passes.h.inc"

Type computeType(Value tensor) {
  Type element = elementOf(tensor);
  return element.isF64() ? element : Float32Type::get(tensor.getContext());
}

Update::Update(Builder &builder, Operation *op)
    : element(computeType(op->getOperand(2))), builder(builder), op(op) {
  Value all = op->getOperand(0);
  for (int64_t index = 0; Size(index) != shapeOf(all)[0]; ++index)
    settings.push_back(
        {&builder, builder.reshape(builder.slice(all, 0, index, 1), {})});
}

Value reduceOverRanks(Builder &builder, StringRef kind, Value piece,
                      ArrayRef<AxisLayout> layouts) {
  Value own = builder.reduce(
      kind, piece, llvm::to_vector(llvm::seq(typeOf(piece).getRank())));
  own = builder.reshape(own, {1});
  own = builder.reinterpret(own, typeOf(own).withLayout({}));
  MeshAttr mesh = getMesh(own.getDefiningOp());
  for (AxisLayout layout : layouts) {
    TensorType all = typeOf(own).withShape({mesh.getAxisSize(layout.axis)});
    own = builder.collective<AllGatherOp>(
        builder.relay(own, {layout.axis, LayoutKind::Split}), layout.axis, all);
    own = builder.reduce(kind, own, {0});
  }
  return own;
}

/// A stage has all of a parameter, or nothing.
static SmallVector<AxisLayout> listPieceLayouts(Operation *op) {
  return llvm::filter_to_vector(
      typeOf(op->getOperand(2)).getLayout(),
      [](AxisLayout layout) { return layout.axis != pipelineAxis; });
}

Term Update::reduceAll(StringRef kind, Term term) const {
  return {&builder,
          reduceOverRanks(builder, kind, term.value, listPieceLayouts(op))};
}

Term Update::sumSquares(Term term) const {
  if (!isReproducible(op))
    return reduceAll("sum", term * term);
  TensorType type = typeOf(term.value).withLayout(listPieceLayouts(op));
  return sumSquaresInFixedPoint(builder, builder.reinterpret(term.value, type))
      .to(element);
}

SmallVector<Value> Update::finish(ArrayRef<Term> results) const {
  SmallVector<Value> values;
  for (auto [result, old] : llvm::zip(results, op->getResults()))
    values.push_back(
        builder.reinterpret(result.to(elementOf(old)).value, typeOf(old)));
  return values;
}

namespace {

SmallVector<Value> expand(Builder &builder, AdamOp op) {
  Update update(builder, op);
  Type element = update.element;
  ArrayRef<Term> settings = update.settings;
  Term rate = settings[0], beta1 = settings[1], beta2 = settings[2];
  Term epsilon = settings[3], decay = settings[4], step = settings[5];
  Term stepSize = (rate / beta1.map<PowOp>(step).complement()).to(element);
  Term correction =
      beta2.map<PowOp>(step).complement().map<RsqrtOp>().to(element);

  Term weight = update.weight(), grad = update.grad();
  if (op.getDecoupled())
    weight = weight * (rate * decay).complement().to(element);
  else
    grad = grad + decay.to(element) * weight;
  Term first = update.state(0);
  first = first + (grad - first) * beta1.complement().to(element);
  Term second = update.state(1) * beta2.to(element) +
                beta2.complement().to(element) * grad * grad;
  SmallVector<Term> results{weight, first, second};
  if (op.getState().size() == 3)
    results.push_back(update.state(2).map<MaxOp>(second));
  Term spread = results.back().map<SqrtOp>() * correction + epsilon.to(element);
  results.front() = weight - stepSize * first / spread;
  return update.finish(results);
}

SmallVector<Value> expand(Builder &builder, SgdOp op) {
  Update update(builder, op);
  Type element = update.element;
  ArrayRef<Term> settings = update.settings;
  Term rate = settings[0], momentum = settings[1];
  Term dampening = settings[2], decay = settings[3];

  Term weight = update.weight();
  Term direction = update.grad() + decay.to(element) * weight;
  SmallVector<Term> results{weight};
  if (!op.getState().empty()) {
    Term buffer = update.state(0) * momentum.to(element) +
                  dampening.complement().to(element) * direction;
    direction =
        op.getNesterov() ? direction + momentum.to(element) * buffer : buffer;
    results.push_back(buffer);
  }
  results.front() = weight - rate.to(element) * direction;
  return update.finish(results);
}

SmallVector<Value> expand(Builder &builder, LambOp op) {
  Update update(builder, op);
  Type element = update.element;
  ArrayRef<Term> settings = update.settings;
  Term rate = settings[0], beta1 = settings[1], beta2 = settings[2];
  Term epsilon = settings[3], decay = settings[4], step = settings[5];
  auto correct = [&](Term moment, Term beta) {
    return moment *
           (beta.number(1) / beta.map<PowOp>(step).complement()).to(element);
  };

  Term weight = update.weight(), grad = update.grad();
  Term first = update.state(0).blend(grad, beta1),
       second = update.state(1).blend(grad * grad, beta2);
  Term direction =
      correct(first, beta1) /
          (correct(second, beta2).map<SqrtOp>() + epsilon.to(element)) +
      decay.to(element) * weight;
  Term size = update.sumSquares(weight), length = update.sumSquares(direction);
  Term trust = (size / length).map<SqrtOp>().clamp(settings[6], settings[7]);
  trust = size.map<MinOp>(length).ifPositive(trust, trust.number(1));
  SmallVector<Term> results{weight - rate.to(element) * trust * direction,
                            first, second};
  if (op.getState().size() == 3)
    results.push_back(update.state(2).blend(trust, settings[8]));
  return update.finish(results);
}

Term sumSquaresInFloats(Builder &builder, ValueRange gradients) {
  // The sum of squares for each layout. Those of split tensors are partial.
  llvm::MapVector<TensorType, Value> sums;
  for (Value gradient : gradients) {
    Term wide = Term{&builder, gradient}.to(computeType(gradient));
    Value sum =
        builder.reduce("sum", (wide * wide).value,
                       llvm::to_vector(llvm::seq(typeOf(gradient).getRank())));
    sum = builder.reshape(builder.cast(sum, builder.getF64Type()), {1});
    Value &total = sums[typeOf(sum)];
    total = total ? builder.map<AddOp>(total, sum) : sum;
  }
  Value total = builder.constant(0, deriveType(builder.getF64Type(), {1}, {}));
  for (auto [type, sum] : sums) {
    for (AxisLayout layout : type.getLayout())
      sum = builder.collective<AllReduceOp>(
          sum, layout.axis,
          typeOf(sum).withAxis({layout.axis, LayoutKind::Replicated}));
    total = builder.map<AddOp>(total, sum);
  }
  return {&builder, total};
}

SmallVector<Value> expand(Builder &builder, GradNormOp op) {
  auto sum = isReproducible(op) ? sumSquaresInFixedPoint : sumSquaresInFloats;
  Term norm =
      sum(builder, op.getGradients()).map<SqrtOp>().to(builder.getF32Type());
  return {builder.reshape(norm.value, {})};
}

SmallVector<Value> expand(Builder &builder, ClipScaleOp op) {
  Term norm{&builder, op.getNorm()}, limit{&builder, op.getLimit()};
  Term scale = limit / (norm + norm.number(1e-6));
  return {scale.map<MinOp>(norm.number(1)).value};
}

struct ExpandUpdatePass : impl::ExpandUpdateBase<ExpandUpdatePass> {
  void runOnOperation() override {
    getOperation().walk([](Operation *any) {
      llvm::TypeSwitch<Operation *>(any)
          .Case<AdamOp, SgdOp, LambOp, FrozenStepOp, AverageOp, GradNormOp,
                ClipScaleOp, EncodeStateOp, DecodeStateOp>([](auto op) {
            Builder builder(op);
            op->replaceAllUsesWith(expand(builder, op));
            op->erase();
          });
    });
  }
};

} // namespace
} // namespace dsx
