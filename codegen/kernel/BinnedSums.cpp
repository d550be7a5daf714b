// The arithmetic of binned sums; see dsx.bin. From its low end, one has the
// number of its top bin in 5 bits, the lower integer in 29 and the upper in 30.
// Those are signed and added as one number, so the upper is found by rounding.
// The upper integer of bin b counts units of 2^(b * width - 126).

#include "codegen/kernel/LaneOps.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace dsx {

using arith::CmpIPredicate;

constexpr int64_t lowerShift = 5, upperShift = 34;
/// It is also the mask of a bin's number. No finite number comes near it.
constexpr int64_t nanBin = 31;
constexpr int64_t f32Fraction = 23, f32Bias = 127;

Value LaneOps::bin(Value reals, Value binWidth) {
  Type f32 = builder.getF32Type();
  VectorType words = vectorOf(builder.getI32Type()),
             longs = vectorOf(builder.getI64Type()), floats = vectorOf(f32);
  auto word = [&](int64_t value) { return integer(value, 32); };
  auto asExponent = [&](Value number) {
    return make<arith::ShLIOp>(number, word(f32Fraction));
  };
  Value bits = make<arith::BitcastOp>(words, reals);
  Value exponent = make<arith::AndIOp>(
      make<arith::ShRUIOp>(bits, word(f32Fraction)), word(255));
  // Vector units cannot divide integers. This is exact for 8 bits.
  Value reciprocal = make<arith::FPToSIOp>(
      words, make<arith::DivFOp>(real(0x1p16 + 24, f32),
                                 make<arith::SIToFPOp>(floats, binWidth)));
  Value number =
      make<arith::ShRUIOp>(make<arith::MulIOp>(exponent, reciprocal), word(16));
  Value shift = make<arith::SubIOp>(word(f32Bias - 1),
                                    make<arith::MulIOp>(number, binWidth));
  Value units = make<arith::BitcastOp>(
      floats, make<arith::AddIOp>(bits, asExponent(shift)));
  units = make<arith::SelectOp>(
      make<arith::CmpIOp>(CmpIPredicate::eq, exponent, word(0)), real(0, f32),
      units);
  number = make<arith::SelectOp>(
      make<arith::CmpIOp>(CmpIPredicate::eq, exponent, word(255)), word(nanBin),
      number);

  Value upper = make<math::RoundEvenOp>(units);
  Value step = make<arith::BitcastOp>(
      floats, asExponent(make<arith::AddIOp>(binWidth, word(f32Bias))));
  Value lower = make<math::RoundEvenOp>(
      make<arith::MulFOp>(make<arith::SubFOp>(units, upper), step));
  Value low = make<arith::OrIOp>(
      make<arith::ShLIOp>(make<arith::FPToSIOp>(words, lower),
                          word(lowerShift)),
      number);
  Value high = make<arith::ExtSIOp>(longs, make<arith::FPToSIOp>(words, upper));
  return make<arith::AddIOp>(make<arith::ShLIOp>(high, integer(upperShift)),
                             make<arith::ExtSIOp>(longs, low));
}

Value LaneOps::findUpper(Value sum) {
  Value half = integer(int64_t{1} << (upperShift - 1));
  return make<arith::ShRSIOp>(make<arith::AddIOp>(sum, half),
                              integer(upperShift));
}

Value LaneOps::addBinned(Value lhs, Value rhs) {
  auto findBin = [&](Value sum) {
    return make<arith::AndIOp>(sum, integer(nanBin));
  };
  Value gap = make<arith::SubIOp>(findBin(lhs), findBin(rhs));
  Value leads = make<arith::CmpIOp>(CmpIPredicate::sge, gap, integer(0));
  Value higher = make<arith::SelectOp>(leads, lhs, rhs);
  Value other = make<arith::SelectOp>(leads, rhs, lhs);
  gap = make<math::AbsIOp>(gap);
  auto gapIs = [&](int64_t bins) {
    return make<arith::CmpIOp>(CmpIPredicate::eq, gap, integer(bins));
  };
  Value demoted = make<arith::ShLIOp>(findUpper(other), integer(lowerShift));
  Value term = make<arith::SelectOp>(
      gapIs(0), make<arith::AndIOp>(other, integer(~nanBin)),
      make<arith::SelectOp>(gapIs(1), demoted, integer(0)));
  return make<arith::AddIOp>(higher, term);
}

Value LaneOps::unbin(Value sum, Value binWidth) {
  constexpr int64_t f64Fraction = 52, f64Bias = 1023;
  Type f32 = builder.getF32Type();
  VectorType words = vectorOf(builder.getI32Type()),
             doubles = vectorOf(builder.getF64Type());
  Value bits = make<arith::ExtSIOp>(vectorOf(builder.getI64Type()), binWidth);
  Value number = make<arith::AndIOp>(sum, integer(nanBin));
  Value upper = findUpper(sum);
  Value lower = make<arith::ShRSIOp>(
      make<arith::SubIOp>(sum, make<arith::ShLIOp>(upper, integer(upperShift))),
      integer(lowerShift));
  // In f64 both products, and their sum, are exact.
  auto scale = [&](Value count, Value exponent) {
    exponent = make<arith::AddIOp>(exponent, integer(f64Bias - f32Bias + 1));
    return make<arith::MulFOp>(
        make<arith::SIToFPOp>(doubles, make<arith::TruncIOp>(words, count)),
        make<arith::BitcastOp>(
            doubles, make<arith::ShLIOp>(exponent, integer(f64Fraction))));
  };
  Value exponent = make<arith::MulIOp>(number, bits);
  Value total =
      make<arith::AddFOp>(scale(upper, exponent),
                          scale(lower, make<arith::SubIOp>(exponent, bits)));
  return make<arith::SelectOp>(
      make<arith::CmpIOp>(CmpIPredicate::eq, number, integer(nanBin)),
      real(std::nan(""), f32), make<arith::TruncFOp>(vectorOf(f32), total));
}

} // namespace dsx
