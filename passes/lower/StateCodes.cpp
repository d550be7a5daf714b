// An optimizer's state in 8 bits, as elementwise ops and a reduction for each
// block. They share the kernel of the update between them.

#include "passes/lower/Update.h"

#include <numbers>

using namespace mlir;

namespace dsx {
namespace {

/// The natural logarithm of the ratio between neighbouring codes.
constexpr double spacing = std::numbers::ln2 / 8;

bool hasSigns(Value codes) { return !elementOf(codes).isUnsignedInteger(); }

double getGreatest(Value codes) { return hasSigns(codes) ? 127 : 255; }

} // namespace

SmallVector<Value> expand(Builder &builder, EncodeStateOp op) {
  Type real = builder.getF32Type();
  // Multiples of the golden ratio spread evenly over any run of steps.
  Term step{&builder, builder.reshape(op.getStep(), {})};
  Term turns = step * step.number(std::numbers::phi);
  Term dither = (turns - turns.map<FloorOp>()).to(real);
  Term values = Term{&builder, op.getValues()}.to(real);
  auto number = [&](double value) { return values.number(value); };
  auto round = [&](Term size) {
    return (size.map<LogOp>() * number(1 / spacing) + dither).map<FloorOp>();
  };

  Term sizes = values.map<AbsOp>();
  // A block of zeros needs an exponent too. One that is not finite keeps that.
  Term greatest{&builder, builder.reduce("max", sizes.value, {1})};
  Term exponents = round(greatest.map<MaxOp>(number(0x1p-126)));
  Term most = number(getGreatest(op.getCodes()));
  Term level = round(sizes) - exponents + most;
  Term least = hasSigns(op.getCodes()) ? number(0)
                                       : sizes.ifPositive(number(1), number(0));
  level = level.ifPositive(level.map<MinOp>(most), least);
  if (hasSigns(op.getCodes()))
    level = values.ifPositive(level, level.map<NegOp>());
  return {level.to(elementOf(op.getCodes())).value, exponents.value};
}

SmallVector<Value> expand(Builder &builder, DecodeStateOp op) {
  Term level = Term{&builder, op.getCodes()}.to(builder.getF32Type());
  Term offset = Term{&builder, op.getExponents()} -
                level.number(getGreatest(op.getCodes()));
  Term size =
      ((level.map<AbsOp>() + offset) * level.number(spacing)).map<ExpOp>();
  Term sign = level.clamp(level.number(-1), level.number(1));
  return {(sign * size).to(elementOf(op)).value};
}

} // namespace dsx
