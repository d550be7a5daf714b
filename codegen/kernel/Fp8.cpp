// A normal number only moves its bits and changes its exponent's bias. The
// subnormal ones are multiples of one unit, which an f32 sum or product finds.
// No f32 here is subnormal, since processors are slow with those.

#include "codegen/kernel/LaneOps.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

#include <cmath>

using namespace mlir;

namespace dsx {
namespace {

using arith::CmpIPredicate;

constexpr int32_t wideMantissa = 23, wideBias = 127;
constexpr int32_t wideInfinity = 0x7F800000, wideNan = 0x7FC00000;
constexpr int32_t narrowNan = 0x7F;

class Conversion {
public:
  Conversion(ImplicitLocOpBuilder &builder, Value like, Type format)
      : builder(builder), lanes(cast<VectorType>(like.getType())),
        hasInfinity(isa<Float8E5M2Type>(format)), mantissa(hasInfinity ? 2 : 3),
        bias(hasInfinity ? 15 : 7), largest(hasInfinity ? 0x7B : 0x7E) {}

  Value widen(Value bytes) {
    Value all = make<arith::ExtUIOp>(words(), bytes);
    Value code = make<arith::AndIOp>(all, word(0x7F));
    Value bits = make<arith::AddIOp>(
        make<arith::ShLIOp>(code, word(wideMantissa - mantissa)),
        word(getRebias()));
    Value small = make<arith::MulFOp>(make<arith::SIToFPOp>(reals(), code),
                                      real(getUnit()));
    bits =
        choose(code, CmpIPredicate::slt, 1 << mantissa, asWords(small), bits);
    bits = choose(code, CmpIPredicate::sgt, largest, word(wideNan), bits);
    if (hasInfinity)
      bits = choose(code, CmpIPredicate::eq, largest + 1, word(wideInfinity),
                    bits);
    Value sign = make<arith::ShLIOp>(make<arith::XOrIOp>(all, code), word(24));
    return make<arith::BitcastOp>(reals(), make<arith::OrIOp>(bits, sign));
  }

  Value narrow(Value value) {
    int32_t dropped = wideMantissa - mantissa;
    Value all = asWords(value);
    Value bits = make<arith::AndIOp>(all, word(INT32_MAX));
    Value odd =
        make<arith::AndIOp>(make<arith::ShRUIOp>(bits, word(dropped)), word(1));
    Value code =
        make<arith::AddIOp>(make<arith::AddIOp>(bits, odd),
                            word((1 << (dropped - 1)) - 1 - getRebias()));
    code = make<arith::MinUIOp>(make<arith::ShRUIOp>(code, word(dropped)),
                                word(largest));
    // The last bit of this number is worth one unit, so the sum rounds to
    // those.
    Value anchor = real(std::ldexp(getUnit(), wideMantissa));
    Value sum =
        make<arith::AddFOp>(make<arith::BitcastOp>(reals(), bits), anchor);
    Value small = make<arith::SubIOp>(asWords(sum), asWords(anchor));
    code = choose(bits, CmpIPredicate::slt, getRebias() + (1 << wideMantissa),
                  small, code);
    code =
        choose(bits, CmpIPredicate::sge, wideInfinity, word(narrowNan), code);
    if (hasInfinity)
      code = choose(bits, CmpIPredicate::eq, wideInfinity, word(largest + 1),
                    code);
    Value sign = make<arith::ShRUIOp>(make<arith::XOrIOp>(all, bits), word(24));
    return make<arith::TruncIOp>(lanes.clone(builder.getI8Type()),
                                 make<arith::OrIOp>(code, sign));
  }

private:
  /// What an f32's exponent has more, in its place.
  int32_t getRebias() const { return (wideBias - bias) << wideMantissa; }
  /// The smallest number above zero.
  float getUnit() const { return std::ldexp(1.0F, 1 - bias - mantissa); }

  VectorType words() { return lanes.clone(builder.getI32Type()); }
  VectorType reals() { return lanes.clone(builder.getF32Type()); }
  Value word(int32_t value) {
    return make<arith::ConstantOp>(DenseElementsAttr::get(words(), value));
  }
  Value real(float value) {
    return make<arith::ConstantOp>(DenseElementsAttr::get(reals(), value));
  }
  Value asWords(Value value) { return make<arith::BitcastOp>(words(), value); }
  Value choose(Value tested, CmpIPredicate predicate, int32_t bound,
               Value onTrue, Value onFalse) {
    return make<arith::SelectOp>(
        make<arith::CmpIOp>(predicate, tested, word(bound)), onTrue, onFalse);
  }

  template <typename Op, typename... Arguments>
  Value make(Arguments... arguments) {
    return Op::create(builder, arguments...);
  }

  ImplicitLocOpBuilder &builder;
  VectorType lanes;
  bool hasInfinity;
  int32_t mantissa, bias;
  /// The code of the largest finite number.
  int32_t largest;
};

} // namespace

Value widenFp8(ImplicitLocOpBuilder &builder, Value bytes, Type format) {
  return Conversion(builder, bytes, format).widen(bytes);
}

Value narrowToFp8(ImplicitLocOpBuilder &builder, Value reals, Type format) {
  return Conversion(builder, reals, format).narrow(reals);
}

} // namespace dsx
