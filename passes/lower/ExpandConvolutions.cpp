// A causal convolution of a few taps is a sum of shifted slices, so it fuses
// with the activation after it.

#include "passes/Passes.h"
#include "passes/lower/Update.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_EXPANDCONVOLUTIONS
#include "passes/Passes.h.inc"

namespace {

int64_t countTaps(Value weight) {
  return shapeOf(weight)[1].getConstant().value_or(1);
}

/// For each tap, the token that each one reads through it, or `backwards` the
/// token that reads each one. They are zeros where there is none.
SmallVector<Term> shift(Builder &builder, Value tokens, Value segments,
                        int64_t taps, bool backwards) {
  auto slide = [&](Value tensor) {
    Size length = shapeOf(tensor)[1];
    Value padded =
        builder.pad(tensor, 1, backwards ? 0 : taps - 1, length + taps - 1);
    return llvm::map_to_vector(llvm::seq(taps), [&](int64_t tap) {
      return Term{
          &builder,
          builder.slice(padded, 1, backwards ? taps - 1 - tap : tap, length)};
    });
  };
  SmallVector<Term> shifted(slide(tokens));
  SmallVector<Term> numbers(segments ? slide(segments) : SmallVector<Term>());
  for (Term &each : shifted)
    each = each.to(computeType(tokens));
  for (auto [each, number] : llvm::zip(shifted, numbers))
    each.value =
        builder.map<SelectOp>(builder.map<EqOp>(number.value, segments),
                              each.value, each.number(0).value);
  return shifted;
}

Value convolve(Builder &builder, Value tokens, Value weight, Value segments,
               bool backwards) {
  int64_t taps = countTaps(weight);
  // Joining the columns lays each one out in a row, for vectors to load.
  Value turned = builder.transpose(weight, {1, 0});
  auto listRows = [&](Value matrix) {
    return llvm::map_to_vector(llvm::seq(taps), [&](int64_t tap) {
      return builder.slice(matrix, 0, tap, 1);
    });
  };
  auto rows = listRows(builder.concat(listRows(turned), 0));
  std::optional<Term> sum;
  for (auto [shifted, row] :
       llvm::zip(shift(builder, tokens, segments, taps, backwards), rows)) {
    Term term = shifted * Term{&builder, row}.like(shifted);
    sum = sum ? *sum + term : term;
  }
  return builder.cast(sum ? sum->value : tokens, elementOf(tokens));
}

SmallVector<Value> expand(Builder &builder, CausalConvOp op) {
  return {convolve(builder, op.getInput(), op.getWeight(), op.getSegments(),
                   /*backwards=*/false)};
}

SmallVector<Value> expand(Builder &builder, CausalConvGradOp op) {
  Value input = op.getInput(), weight = op.getWeight();
  Value inputGrad = convolve(builder, op.getGrad(), weight, op.getSegments(),
                             /*backwards=*/true);
  // From the shifted gradient, so that the input needs no padded copy.
  SmallVector<Value> columns;
  for (Term shifted : shift(builder, op.getGrad(), op.getSegments(),
                            countTaps(weight), /*backwards=*/true)) {
    Term product = shifted * Term{&builder, input}.like(shifted);
    columns.push_back(builder.reshape(
        builder.reduce("sum", product.value, {0, 1}), {shapeOf(weight)[0], 1}));
  }
  return {inputGrad,
          builder.cast(builder.concat(columns, 1), elementOf(weight))};
}

struct ExpandConvolutionsPass
    : impl::ExpandConvolutionsBase<ExpandConvolutionsPass> {
  void runOnOperation() override {
    getOperation().walk([](Operation *any) {
      llvm::TypeSwitch<Operation *>(any).Case<CausalConvOp, CausalConvGradOp>(
          [](auto op) {
            Builder builder(op);
            for (auto [old, fresh] :
                 llvm::zip(op->getResults(), expand(builder, op)))
              old.replaceAllUsesWith(builder.reinterpret(fresh, typeOf(old)));
            op->erase();
          });
    });
  }
};

} // namespace
} // namespace dsx
