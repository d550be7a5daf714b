// The instructions that only compute. Approximate ones are exact here, and
// subnormal numbers are never flushed.

#include "test/gpu/doubles/Ptx.h"

#include "runtime/program/Error.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>

namespace dsx::doubles {
namespace {

using enum Opcode;
using enum Modifier;
using Wider = __int128;

double decode(uint64_t bits, Type type) {
  if (type.bits == 64)
    return std::bit_cast<double>(bits);
  if (type.bits == 32)
    return std::bit_cast<float>(static_cast<uint32_t>(bits));
  if (type.kind == Type::Kind::BFloat)
    return c10::BFloat16(bits, c10::BFloat16::from_bits());
  return c10::Half(bits, c10::Half::from_bits());
}

uint64_t encode(double value, Type type) {
  if (type.bits == 64)
    return std::bit_cast<uint64_t>(value);
  auto single = static_cast<float>(value);
  if (type.bits == 32)
    return std::bit_cast<uint32_t>(single);
  return type.kind == Type::Kind::BFloat ? c10::BFloat16(single).x
                                         : c10::Half(single).x;
}

Wider toInteger(uint64_t bits, Type type) {
  bits = extend(bits, type);
  return type.kind == Type::Kind::Signed ? Wider{static_cast<int64_t>(bits)}
                                         : Wider{bits};
}

template <typename Number>
bool compare(const Instruction &op, Number lhs, Number rhs) {
  if (lhs == rhs)
    return op.has(Equal);
  return op.has(lhs < rhs ? Less : lhs > rhs ? Greater : Unordered);
}

double computeReal(const Instruction &op, double a, double b, double c) {
  switch (op.opcode) {
  case Abs:
    return std::abs(a);
  case Add:
    return a + b;
  case Copysign:
    return std::copysign(b, a);
  case Cos:
    return std::cos(a);
  case Div:
    return a / b;
  case Ex2:
    return std::exp2(a);
  case Fma:
  case Mad:
    return op.type.bits == 32
               ? std::fmaf(static_cast<float>(a), static_cast<float>(b),
                           static_cast<float>(c))
               : std::fma(a, b, c);
  case Lg2:
    return std::log2(a);
  case Max:
    return op.has(NaN) && std::isunordered(a, b) ? NAN : std::fmax(a, b);
  case Min:
    return op.has(NaN) && std::isunordered(a, b) ? NAN : std::fmin(a, b);
  case Mul:
    return a * b;
  case Neg:
    return -a;
  case Rcp:
    return 1 / a;
  case Rsqrt:
    return 1 / std::sqrt(a);
  case Sin:
    return std::sin(a);
  case Sqrt:
    return std::sqrt(a);
  case Sub:
    return a - b;
  case Tanh:
    return std::tanh(a);
  default:
    fail("an integer instruction is given floats");
  }
}

uint64_t convert(const Instruction &op, uint64_t bits) {
  if (!op.from.isFloat()) {
    Wider integer = toInteger(bits, op.from);
    // Chopped to its type, then extended to a register that may be wider.
    if (!op.type.isFloat())
      return toInteger(static_cast<uint64_t>(integer), op.type);
    return encode(op.type.bits == 64 ? static_cast<double>(integer)
                                     : static_cast<float>(integer),
                  op.type);
  }
  double value = decode(bits, op.from);
  value = op.has(Rni)   ? std::nearbyint(value)
          : op.has(Rzi) ? std::trunc(value)
          : op.has(Rmi) ? std::floor(value)
          : op.has(Rpi) ? std::ceil(value)
                        : value;
  if (op.type.isFloat())
    return encode(op.has(Sat) ? std::fmin(std::fmax(value, 0), 1) : value,
                  op.type);
  bool isSigned = op.type.kind == Type::Kind::Signed;
  Wider top = Wider{1} << (op.type.bits - (isSigned ? 1 : 0));
  auto whole = static_cast<Wider>(
      std::isnan(value) ? 0 : std::clamp(value, -0x1p65, 0x1p65));
  return std::clamp<Wider>(whole, isSigned ? -top : 0, top - 1);
}

uint64_t computeFloats(const Instruction &op, const uint64_t *values) {
  auto inLane = [&](int shift) {
    // A conversion's first operand goes to the upper half of a pair.
    if (op.opcode == Cvt)
      return convert(op, values[op.type.pair && shift == 0 ? 1 : 0]);
    auto get = [&](int index) {
      return decode(values[index] >> shift, op.type);
    };
    if (op.opcode == Setp)
      return uint64_t{compare(op, get(0), get(1))};
    return encode(computeReal(op, get(0), get(1), get(2)), op.type);
  };
  bool directed = op.has(Rz) || op.has(Rm) || op.has(Rp);
  if (directed)
    std::fesetround(op.has(Rz)   ? FE_TOWARDZERO
                    : op.has(Rm) ? FE_DOWNWARD
                                 : FE_UPWARD);
  volatile uint64_t result =
      op.type.pair ? inLane(0) | inLane(16) << 16 : inLane(0);
  if (directed)
    std::fesetround(FE_TONEAREST);
  return result;
}

uint64_t permuteBytes(uint64_t bytes, uint64_t choices) {
  uint64_t result = 0;
  for (int index = 0; index < 4; ++index, choices >>= 4) {
    auto byte = static_cast<int8_t>(bytes >> 8 * (choices & 7));
    result |= uint64_t{static_cast<uint8_t>(choices & 8 ? byte >> 7 : byte)}
              << 8 * index;
  }
  return result;
}

uint64_t computeInteger(const Instruction &op, const uint64_t *values,
                        bool &carry) {
  const int bits = op.type.bits;
  Wider a = toInteger(values[0], op.type), b = toInteger(values[1], op.type);
  auto amount = [&](int index) {
    return static_cast<int>(std::min<uint32_t>(values[index], bits));
  };
  auto multiply = [&]() -> uint64_t {
    auto product =
        static_cast<unsigned __int128>(a) * static_cast<unsigned __int128>(b);
    return op.has(Hi) ? product >> bits : product;
  };
  auto add = [&](uint64_t lhs, uint64_t rhs, int sign,
                 bool takesCarry) -> uint64_t {
    Type plain{Type::Kind::Unsigned, bits * (op.has(Wide) ? 2 : 1)};
    Wider sum = toInteger(lhs, plain) +
                sign * (toInteger(rhs, plain) + (takesCarry && carry));
    if (op.has(Cc))
      carry = (sum >> bits) != 0;
    return sum;
  };
  switch (op.opcode) {
  case Abs:
    return a < 0 ? -a : a;
  case Add:
  case Addc:
    return add(a, b, 1, op.opcode == Addc);
  case And:
    return a & b;
  case Bfe:
    return amount(2) ? extend(a >> amount(1), {op.type.kind, amount(2)}) : 0;
  case Bfi: {
    Wider field = ((Wider{1} << amount(3)) - 1) << amount(2);
    return (b & ~field) | (a << amount(2) & field);
  }
  case Clz:
    return std::countl_zero(static_cast<uint64_t>(a)) - (64 - bits);
  case Div:
    return b ? a / b : -1;
  case Mad:
  case Madc:
    return add(multiply(), values[2], 1, op.opcode == Madc);
  case Max:
    return std::max(a, b);
  case Min:
    return std::min(a, b);
  case Mul:
    return multiply();
  case Neg:
    return -a;
  case Not:
    return ~a & ((Wider{1} << bits) - 1);
  case Or:
    return a | b;
  case Prmt:
    return permuteBytes(a | b << 32, values[2]);
  case Rem:
    return b ? a % b : -1;
  case Setp:
    return compare(op, a, b);
  case Shf:
    return op.has(Left) ? (a | b << 32) << (values[2] & 31) >> 32
                        : (a | b << 32) >> (values[2] & 31);
  case Shl:
    return static_cast<unsigned __int128>(a) << amount(1);
  case Shr:
    return a >> amount(1);
  case Sub:
  case Subc:
    return add(a, b, -1, op.opcode == Subc);
  case Xor:
    return a ^ b;
  default:
    fail("an instruction for floats is given integers");
  }
}

} // namespace

uint64_t compute(const Instruction &op, const uint64_t *values, bool &carry) {
  if (op.opcode == Selp)
    return values[2] & 1 ? values[0] : values[1];
  if (op.opcode == Cvt || op.type.isFloat())
    return computeFloats(op, values);
  return computeInteger(op, values, carry);
}

} // namespace dsx::doubles
