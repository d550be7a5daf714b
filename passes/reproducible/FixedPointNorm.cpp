// Integers add up in any order, but need a scale. The greatest element gives
// one under which no sum overflows, and that sum gives the finest such scale.

#include "passes/reproducible/FixedPointNorm.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace dsx {

/// The "sum" or "max" of what `map` makes of all the elements, in f64.
static Term reduceElements(Builder &builder, StringRef kind, ValueRange tensors,
                           function_ref<Term(Term)> map) {
  // One collective for all that have the same layout.
  llvm::MapVector<Type, SmallVector<Value>> parts;
  for (Value tensor : tensors) {
    Value mapped = map(Term{&builder, tensor}.to(builder.getF32Type())).value;
    parts[typeOf(mapped).withShape({})].push_back(
        reduceOverRanks(builder, kind, mapped, {}));
  }
  SmallVector<Value> totals;
  for (auto &[type, own] : parts)
    totals.push_back(reduceOverRanks(builder, kind, builder.concat(own, 0),
                                     cast<TensorType>(type).getLayout()));
  return Term{&builder, builder.reduce(kind, builder.concat(totals, 0), {0})}
      .to(builder.getF64Type());
}

Term sumSquaresInFixedPoint(Builder &builder, ValueRange tensors) {
  Type f32 = builder.getF32Type(), f64 = builder.getF64Type();
  if (tensors.empty())
    return {&builder, builder.constant(0, deriveType(f64, {1}, {}))};
  Term peak = reduceElements(builder, "max", tensors,
                             [](Term x) { return x.map<AbsOp>(); });
  // So that the scales stay finite in f32.
  peak = peak.map<MaxOp>(peak.number(0x1p-64));
  // Squares are rounded up, so that the first sum is a bound on the second.
  auto sumAt = [&](Term scale) {
    return reduceElements(builder, "sum", tensors, [&](Term x) {
      x = x * scale;
      Term square = (x * x).map<NegOp>().map<FloorOp>().map<NegOp>();
      return square.to(builder.getI64Type());
    });
  };
  Term coarse = (peak.number(0x1p11) / peak).to(f32);
  Term bound = sumAt(coarse).map<MaxOp>(peak.number(1));
  Term fine =
      (coarse.to(f64) * (peak.number(0x1p60) / bound).map<SqrtOp>()).to(f32);
  Term total = sumAt(fine) / (fine.to(f64) * fine.to(f64));
  Value isFinite = peak.map<LtOp>(peak.number(HUGE_VAL)).value;
  return {&builder, builder.map<SelectOp>(isFinite, total.value, peak.value)};
}

} // namespace dsx
