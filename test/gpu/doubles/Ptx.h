// The subset of PTX that LLVM and libdevice produce for dsx, read and run on
// the host. Anything else is refused.

#pragma once

#include "test/gpu/doubles/Machine.h"

#include <span>
#include <vector>

namespace dsx::doubles {

struct Type {
  enum class Kind : uint8_t { Unsigned, Signed, Float, BFloat };
  Kind kind = Kind::Unsigned;
  int bits = 0;
  /// Two 16-bit floats in one register.
  bool pair = false;

  bool isFloat() const { return kind == Kind::Float || kind == Kind::BFloat; }
};

// clang-format off
enum class Opcode : uint8_t {
  Abs, Add, Addc, And, Bar, Bfe, Bfi, Bra, Call, Clz, Copysign, Cos, Cvt, Cvta,
  Div, Ex2, Fma, Ld, Lg2, Mad, Madc, Max, Min, Mov, Mul, Neg, Not, Or, Prmt, Rcp,
  Rem, Ret, Rsqrt, Selp, Setp, Shf, Shfl, Shl, Shr, Sin, Sqrt, St, Sub, Subc,
  Tanh, Xor
};

enum class Modifier : uint8_t {
  Hi, Wide, Cc, Sat, NaN, Left, Rz, Rm, Rp, Rni, Rzi, Rmi, Rpi,
  Param, Shared, Local,
  // A comparison is true for some of these outcomes.
  Less, Equal, Greater, Unordered
};
// clang-format on

struct Instruction {
  bool has(Modifier modifier) const {
    return (modifiers >> static_cast<int>(modifier)) & 1;
  }

  Opcode opcode{};
  uint32_t modifiers = 0;
  Type type;
  /// Of a conversion's source.
  Type from;
  /// Registers. Constants have registers too.
  std::vector<int> results;
  std::vector<int> operands;
  /// From an address; or the instruction that a branch or call goes to.
  int64_t offset = 0;
  int guard = -1;
  bool guardValue = true;
};

struct Kernel {
  static constexpr int kThreadRegister = 0;
  static constexpr int kBlockRegister = 1;
  static constexpr int kBlocksRegister = 2;

  std::string name;
  /// With that of the module's functions before it.
  std::vector<Instruction> code;
  int entry = 0;
  /// As a thread starts with them.
  std::vector<uint64_t> registers;
  std::vector<int> parameters;
  int64_t sharedBytes = 0;
  int64_t localBytes = 0;
  int mostThreads = 1024;
};

struct Module {
  /// The compute capability that it needs.
  int capability = 0;
  std::map<std::string, Kernel> kernels;
};

/// Puts the module's tables on the stream's device. Both throw dsx::Error.
Module parsePtx(std::string_view text, Stream &stream);
void runKernel(const Kernel &kernel, int64_t blocks, int threads,
               std::span<const uint64_t> parameters, const Job &job);

/// The result of an instruction that only computes, from its operands' values.
uint64_t compute(const Instruction &instruction, const uint64_t *values,
                 bool &carry);

/// Cuts `bits` to the type's width, and extends them as its sign says.
inline uint64_t extend(uint64_t bits, Type type) {
  int unused = 64 - type.bits * (type.pair ? 2 : 1);
  if (type.kind == Type::Kind::Signed)
    return static_cast<int64_t>(bits << unused) >> unused;
  return bits << unused >> unused;
}

} // namespace dsx::doubles
