// Maps each elementwise op to arith and math ops with PyTorch's semantics.

#include "codegen/kernel/LaneOps.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace dsx {
namespace {

using arith::CmpFPredicate;
using arith::CmpIPredicate;
using vector::CombiningKind;

bool isUnsigned(Type element) {
  return element.isInteger(1) || element.isUnsignedInteger();
}

unsigned bitsOf(Value value) {
  return getElementTypeOrSelf(value).getIntOrFloatBitWidth();
}

CombiningKind combiningKind(StringRef kind, Type element) {
  if (kind == "sum")
    return element.isInteger(1) ? CombiningKind::OR : CombiningKind::ADD;
  bool greatest = kind == "max";
  if (isa<FloatType>(element))
    return greatest ? CombiningKind::MAXIMUMF : CombiningKind::MINIMUMF;
  if (isUnsigned(element))
    return greatest ? CombiningKind::MAXUI : CombiningKind::MINUI;
  return greatest ? CombiningKind::MAXSI : CombiningKind::MINSI;
}

} // namespace

VectorType LaneOps::vectorOf(Type scalar) const {
  return VectorType::get({width}, scalar);
}

Type LaneOps::storedType(Type element) const {
  if (isa<FloatType>(element) && !element.isBF16() && !element.isFloat(8))
    return element;
  return builder.getIntegerType(std::max(element.getIntOrFloatBitWidth(), 8U));
}

Type LaneOps::registerType(Type element) const {
  if (isa<FloatType>(element))
    return element.isF64() ? element : builder.getF32Type();
  return builder.getIntegerType(element.getIntOrFloatBitWidth());
}

Value LaneOps::real(double value, Type scalar) {
  return make<arith::ConstantOp>(DenseElementsAttr::get(
      vectorOf(scalar), Attribute(builder.getFloatAttr(scalar, value))));
}

Value LaneOps::integer(int64_t value, unsigned bits) {
  APInt number = APInt(64, static_cast<uint64_t>(value)).trunc(bits);
  return make<arith::ConstantOp>(
      DenseElementsAttr::get(vectorOf(builder.getIntegerType(bits)), number));
}

Value LaneOps::splat(Value scalar) {
  return make<vector::BroadcastOp>(vectorOf(scalar.getType()), scalar);
}

Value LaneOps::extract(Value vector, int64_t lane) {
  return make<vector::ExtractOp>(vector, lane);
}

Value LaneOps::laneNumbers() {
  return make<arith::ConstantOp>(
      builder.getI64VectorAttr(llvm::to_vector(llvm::seq(width))));
}

// A bf16 is the top half of an f32. Spelling that out keeps LLVM from calling a
// library for each element on processors without bf16 instructions.
Value LaneOps::fromMemory(Value stored, Type element) {
  VectorType type = vectorOf(registerType(element));
  if (element.isInteger(1))
    return make<arith::CmpIOp>(CmpIPredicate::ne, stored, integer(0, 8));
  if (element.isFloat(8))
    return widenFp8(builder, stored, element);
  if (element.isF16())
    return make<arith::ExtFOp>(type, stored);
  if (!element.isBF16())
    return stored;
  Value bits = make<arith::ExtUIOp>(vectorOf(builder.getI32Type()), stored);
  return make<arith::BitcastOp>(type,
                                make<arith::ShLIOp>(bits, integer(16, 32)));
}

Value LaneOps::toMemory(Value value, Type element) {
  VectorType type = vectorOf(storedType(element));
  if (element.isInteger(1))
    return make<arith::ExtUIOp>(type, value);
  if (element.isFloat(8))
    return narrowToFp8(builder, value, element);
  if (element.isF16())
    return make<arith::TruncFOp>(type, value);
  if (!element.isBF16())
    return value;
  Value bits = make<arith::BitcastOp>(vectorOf(builder.getI32Type()), value);
  Value half = integer(16, 32);
  Value odd =
      make<arith::AndIOp>(make<arith::ShRUIOp>(bits, half), integer(1, 32));
  Value nearest =
      make<arith::AddIOp>(bits, make<arith::AddIOp>(odd, integer(0x7FFF, 32)));
  Value isNan = make<arith::CmpFOp>(CmpFPredicate::UNO, value, value);
  nearest = make<arith::SelectOp>(isNan, integer(0x7FC00000, 32), nearest);
  return make<arith::TruncIOp>(type, make<arith::ShRUIOp>(nearest, half));
}

Value LaneOps::round(Value value, Type element) {
  if (element.isFloat(16) || element.isFloat(8))
    return fromMemory(toMemory(value, element), element);
  return value;
}

Value LaneOps::convert(Value value, Type from, Type to) {
  VectorType type = vectorOf(registerType(to));
  bool fromReal = isa<FloatType>(from), toReal = isa<FloatType>(to);
  unsigned bits = bitsOf(value);
  if (to.isInteger(1))
    return fromReal ? make<arith::CmpFOp>(CmpFPredicate::UNE, value,
                                          real(0, registerType(from)))
                    : make<arith::CmpIOp>(CmpIPredicate::ne, value,
                                          integer(0, bits));
  if (fromReal && !toReal)
    return convert(make<arith::FPToSIOp>(vectorOf(builder.getI64Type()), value),
                   builder.getI64Type(), to);
  if (!fromReal && toReal)
    value = isUnsigned(from) ? make<arith::UIToFPOp>(type, value)
                             : make<arith::SIToFPOp>(type, value);
  else if (bits > type.getElementTypeBitWidth())
    value = toReal ? make<arith::TruncFOp>(type, value)
                   : make<arith::TruncIOp>(type, value);
  else if (bits < type.getElementTypeBitWidth())
    value = toReal             ? make<arith::ExtFOp>(type, value)
            : isUnsigned(from) ? make<arith::ExtUIOp>(type, value)
                               : make<arith::ExtSIOp>(type, value);
  return round(value, to);
}

// MLIR's polynomials flush subnormal numbers, so these shift the range.
Value LaneOps::exp(Value x) {
  constexpr double shift = 32;
  Type type = getElementTypeOrSelf(x);
  Value tiny = make<arith::CmpFOp>(CmpFPredicate::OLT, x, real(-80, type));
  Value raised = make<arith::AddFOp>(x, real(shift, type));
  Value power = make<math::ExpOp>(make<arith::SelectOp>(tiny, raised, x));
  Value lowered = real(std::exp(-shift), type);
  return make<arith::MulFOp>(
      power, make<arith::SelectOp>(tiny, lowered, real(1, type)));
}

Value LaneOps::log(Value x) {
  constexpr double factor = 0x1p32;
  Type type = getElementTypeOrSelf(x);
  Value tiny = make<arith::CmpFOp>(CmpFPredicate::OLT, x, real(0x1p-120, type));
  Value raised = make<arith::MulFOp>(x, real(factor, type));
  Value result = make<math::LogOp>(make<arith::SelectOp>(tiny, raised, x));
  Value lowered = make<arith::SubFOp>(result, real(std::log(factor), type));
  return make<arith::SelectOp>(tiny, lowered, result);
}

Value LaneOps::applyToReals(Operation *op, Value lhs, Value rhs) {
  auto compare = [&](CmpFPredicate predicate) {
    return make<arith::CmpFOp>(predicate, lhs, rhs);
  };
  auto one = [&] { return real(1, getElementTypeOrSelf(lhs)); };
  return llvm::TypeSwitch<Operation *, Value>(op)
      .Case([&](NegOp) { return make<arith::NegFOp>(lhs); })
      .Case([&](AbsOp) { return make<math::AbsFOp>(lhs); })
      .Case([&](ExpOp) { return exp(lhs); })
      .Case([&](LogOp) { return log(lhs); })
      .Case([&](SqrtOp) { return make<math::SqrtOp>(lhs); })
      .Case([&](RsqrtOp) { return make<math::RsqrtOp>(lhs); })
      .Case([&](TanhOp) { return make<math::TanhOp>(lhs); })
      .Case([&](ErfOp) { return make<math::ErfOp>(lhs); })
      .Case([&](SinOp) { return make<math::SinOp>(lhs); })
      .Case([&](CosOp) { return make<math::CosOp>(lhs); })
      .Case([&](FloorOp) { return make<math::FloorOp>(lhs); })
      .Case([&](SigmoidOp) {
        Value unit = one();
        Value decay = make<math::ExpOp>(make<arith::NegFOp>(lhs));
        return make<arith::DivFOp>(unit, make<arith::AddFOp>(unit, decay));
      })
      .Case([&](AddOp) { return make<arith::AddFOp>(lhs, rhs); })
      .Case([&](SubOp) { return make<arith::SubFOp>(lhs, rhs); })
      .Case([&](MulOp) { return make<arith::MulFOp>(lhs, rhs); })
      .Case([&](DivOp) { return make<arith::DivFOp>(lhs, rhs); })
      .Case([&](PowOp) { return make<math::PowFOp>(lhs, rhs); })
      .Case([&](EqOp) { return compare(CmpFPredicate::OEQ); })
      .Case([&](NeOp) { return compare(CmpFPredicate::UNE); })
      .Case([&](LtOp) { return compare(CmpFPredicate::OLT); })
      .Case([&](LeOp) { return compare(CmpFPredicate::OLE); })
      .DefaultUnreachable();
}

Value LaneOps::applyToIntegers(Operation *op, Value lhs, Value rhs) {
  Type element = elementOf(op->getOperand(0));
  bool natural = isUnsigned(element);
  auto compare = [&](CmpIPredicate predicate) {
    return make<arith::CmpIOp>(predicate, lhs, rhs);
  };
  return llvm::TypeSwitch<Operation *, Value>(op)
      .Case([&](NegOp) {
        return make<arith::SubIOp>(integer(0, bitsOf(lhs)), lhs);
      })
      .Case([&](AbsOp) { return natural ? lhs : make<math::AbsIOp>(lhs); })
      .Case([&](NotOp) {
        return make<arith::XOrIOp>(lhs, integer(-1, bitsOf(lhs)));
      })
      .Case([&](AddOp) { return combine("sum", element, lhs, rhs); })
      .Case([&](SubOp) { return make<arith::SubIOp>(lhs, rhs); })
      .Case([&](MulOp) { return make<arith::MulIOp>(lhs, rhs); })
      .Case([&](AndOp) { return make<arith::AndIOp>(lhs, rhs); })
      .Case([&](OrOp) { return make<arith::OrIOp>(lhs, rhs); })
      .Case([&](EqOp) { return compare(CmpIPredicate::eq); })
      .Case([&](NeOp) { return compare(CmpIPredicate::ne); })
      .Case([&](LtOp) {
        return compare(natural ? CmpIPredicate::ult : CmpIPredicate::slt);
      })
      .Case([&](LeOp) {
        return compare(natural ? CmpIPredicate::ule : CmpIPredicate::sle);
      })
      .DefaultUnreachable();
}

Value LaneOps::apply(Operation *op, ValueRange operands) {
  Type from = elementOf(op->getOperand(0)), to = elementOf(op->getResult(0));
  Value lhs = operands.front(), rhs = operands.back();
  if (isa<CastOp>(op))
    return convert(lhs, from, to);
  if (isa<SelectOp>(op))
    return make<arith::SelectOp>(lhs, operands[1], rhs);
  if (isa<BinOp>(op))
    return bin(lhs, rhs);
  if (isa<BinnedAddOp>(op))
    return addBinned(lhs, rhs);
  if (isa<UnbinOp>(op))
    return unbin(lhs, rhs);
  if (isa<MaxOp, MinOp>(op))
    return combine(isa<MaxOp>(op) ? "max" : "min", from, lhs, rhs);
  return isa<FloatType>(from) ? round(applyToReals(op, lhs, rhs), to)
                              : applyToIntegers(op, lhs, rhs);
}

Value LaneOps::neutral(StringRef kind, Type element) {
  bool sum = kind == "sum" || kind == "binned", greatest = kind == "max";
  if (isa<FloatType>(element))
    return real(sum ? 0 : (greatest ? -HUGE_VAL : HUGE_VAL),
                registerType(element));
  unsigned bits = element.getIntOrFloatBitWidth();
  if (sum || isUnsigned(element))
    return integer(sum || greatest ? 0 : -1, bits);
  return integer(greatest ? llvm::minIntN(bits) : llvm::maxIntN(bits), bits);
}

Value LaneOps::combine(StringRef kind, Type element, Value lhs, Value rhs) {
  if (kind == "binned")
    return addBinned(lhs, rhs);
  return vector::makeArithReduction(builder, builder.getLoc(),
                                    combiningKind(kind, element), lhs, rhs);
}

Value LaneOps::combineLanes(StringRef kind, Type element, Value value) {
  // Each lane meets the one `distance` away, in a tree of fixed shape.
  for (int64_t distance = width / 2; distance > 0; distance /= 2) {
    auto partners = llvm::map_to_vector(
        llvm::seq(width), [&](int64_t lane) { return lane ^ distance; });
    value = combine(kind, element, value,
                    make<vector::ShuffleOp>(value, value, ArrayRef(partners)));
  }
  return value;
}

Value LaneOps::stir(Value value, int64_t shift, uint64_t factor) {
  unsigned bits = bitsOf(value);
  Value shifted = make<arith::ShRUIOp>(value, integer(shift, bits));
  return make<arith::MulIOp>(make<arith::XOrIOp>(value, shifted),
                             integer(static_cast<int64_t>(factor), bits));
}

Value LaneOps::random(Value indices, Value seed, Value stream) {
  VectorType words = vectorOf(builder.getI32Type());
  auto low = [&](Value value) { return make<arith::TruncIOp>(words, value); };
  auto high = [&](Value value) {
    return low(make<arith::ShRUIOp>(value, integer(32)));
  };
  // The key is SplitMix64's output number `stream`; it leaves the loops.
  constexpr auto golden = static_cast<int64_t>(0x9E3779B97F4A7C15);
  Value key = make<arith::MulIOp>(splat(stream), integer(golden));
  key = make<arith::AddIOp>(key, splat(seed));
  key = stir(stir(stir(key, 30, 0xBF58476D1CE4E5B9), 27, 0x94D049BB133111EB),
             31, 1);
  // Two rounds of MurmurHash3's 32-bit finaliser, each keyed. Unlike Philox it
  // needs no widening multiply, which most vector units lack.
  auto mix = [&](Value value) {
    return stir(stir(stir(value, 16, 0x85EBCA6B), 13, 0xC2B2AE35), 16, 1);
  };
  Value bits = mix(make<arith::XOrIOp>(low(indices), low(key)));
  bits = mix(
      make<arith::AddIOp>(bits, make<arith::XOrIOp>(high(indices), high(key))));
  // 24 bits are exact in an f32.
  Type f32 = builder.getF32Type();
  Value number = make<arith::SIToFPOp>(
      vectorOf(f32), make<arith::ShRUIOp>(bits, integer(8, 32)));
  return make<arith::MulFOp>(number, real(0x1p-24, f32));
}

} // namespace dsx
