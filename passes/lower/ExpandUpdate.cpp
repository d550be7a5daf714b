// Writes the gradient norm, clipping and the optimizers as elementwise ops and
// reductions, with the formulas of torch.optim.

#include "dialect/Builder.h"
#include "passes/Passes.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_EXPANDUPDATE
#include "passes/Passes.h.inc"

namespace {

/// A value with operators, so that formulas read as formulas.
struct Term {
  Builder *builder;
  Value value;

  template <typename Op>
  Term map() const {
    return {builder, builder->map<Op>(value)};
  }
  template <typename Op>
  Term map(Term rhs) const {
    return {builder, builder->map<Op>(value, rhs.value)};
  }
  Term to(Type element) const {
    return {builder, builder->cast(value, element)};
  }
  Term number(double constant) const {
    return {builder, builder->scalar(constant, value)};
  }
  Term operator+(Term rhs) const { return map<AddOp>(rhs); }
  Term operator-(Term rhs) const { return map<SubOp>(rhs); }
  Term operator*(Term rhs) const { return map<MulOp>(rhs); }
  Term operator/(Term rhs) const { return map<DivOp>(rhs); }
  Term complement() const { return number(1) - *this; }
};

/// 16-bit tensors are updated in f32.
Type computeType(Value tensor) {
  Type element = elementOf(tensor);
  return element.isF64() ? element : Float32Type::get(tensor.getContext());
}

/// The operands of an optimizer's op, in the type that it computes in. Settings
/// stay f64 until they meet a tensor: 1 - beta2 has few digits in f32.
class Update {
public:
  template <typename Op>
  Update(Builder &builder, Op op)
      : element(computeType(op.getWeight())), builder(builder), op(op) {
    Value all = op.getSettings();
    for (int64_t index = 0; Size(index) != shapeOf(all)[0]; ++index)
      settings.push_back(
          {&builder, builder.reshape(builder.slice(all, 0, index, 1), {})});
  }

  Term weight() const { return operand(2); }
  Term grad() const { return operand(3) * operand(1); }
  Term state(unsigned index) const { return operand(4 + index); }

  SmallVector<Value> finish(ArrayRef<Term> results) const {
    return llvm::map_to_vector(results, [&](Term result) {
      return result.to(elementOf(op->getOperand(2))).value;
    });
  }

  Type element;
  SmallVector<Term> settings;

private:
  Term operand(unsigned index) const {
    return Term{&builder, op->getOperand(index)}.to(element);
  }

  Builder &builder;
  Operation *op;
};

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

SmallVector<Value> expand(Builder &builder, GradNormOp op) {
  // The sum of squares for each layout. Those of split tensors are partial.
  llvm::MapVector<TensorType, Value> sums;
  for (Value gradient : op.getGradients()) {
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
  Term norm = Term{&builder, total}.map<SqrtOp>().to(builder.getF32Type());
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
          .Case<AdamOp, SgdOp, GradNormOp, ClipScaleOp>([](auto op) {
            Builder builder(op);
            op->replaceAllUsesWith(expand(builder, op));
            op->erase();
          });
    });
  }
};

} // namespace
} // namespace dsx
