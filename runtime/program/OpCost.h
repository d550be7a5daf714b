// The arithmetic and the memory traffic of a program's instructions.

#pragma once

#include "runtime/program/Program.pb.h"

#include <cstdint>
#include <span>
#include <vector>

namespace dsx {

struct OpCost {
  enum class Kind : uint8_t { Matmul, Attention, Other };
  enum class Operands : uint8_t { Fp32, Bf16, Fp16, Fp8 };

  Kind kind = Kind::Other;
  /// Of matmuls and attention alone. A causal mask halves them.
  double flops = 0;
  /// Read and written.
  double bytes = 0;
  Operands operands = Operands::Fp32;
  /// The sum of the reciprocals of a matmul's three sides, or the reciprocal
  /// of attention's number of keys.
  double thinness = 0;
};

/// A valid program at some values of its symbols, on the rank whose pieces are
/// largest. Measured sizes count as typical.
class SizedProgram {
public:
  SizedProgram(const proto::Program &program, std::span<const int64_t> symbols);

  int64_t countElements(const proto::View &view) const;
  int64_t countBytes(const proto::View &view) const;
  int64_t countBytes(const proto::Binding &binding) const;
  /// Of the whole tensor that a collective gathers, adds up or exchanges.
  int64_t countCollectiveBytes(const proto::Function &function,
                               const proto::Instruction &instruction) const;
  OpCost countOpCost(const proto::Function &function,
                     const proto::Instruction &instruction) const;

  const proto::Program &program;
  std::vector<int64_t> sizes;
};

/// The share of a collective's whole tensor that leaves a rank of a ring.
double findShareSent(proto::Collective::Kind kind, int64_t ranks);

} // namespace dsx
