// Takes an instruction's FLOPs from the compiler, and its bytes from its views.

#include "runtime/program/OpCost.h"

#include "runtime/program/Sizes.h"

#include <algorithm>

namespace dsx {
namespace {

template <typename Tensor>
int64_t multiplyOut(const Tensor &tensor, std::span<const int64_t> sizes) {
  int64_t elements = 1;
  for (int size : tensor.sizes())
    elements = multiplySizes(elements, sizes[size]);
  return elements;
}

OpCost::Operands classify(proto::ElementType type) {
  if (type == proto::F8_E4M3 || type == proto::F8_E5M2)
    return OpCost::Operands::Fp8;
  if (type == proto::BF16)
    return OpCost::Operands::Bf16;
  return type == proto::F16 ? OpCost::Operands::Fp16 : OpCost::Operands::Fp32;
}

/// A broadcast dimension is read once.
double countTouched(const proto::View &view, std::span<const int64_t> sizes) {
  auto bytes = static_cast<double>(getElementBytes(view.type()));
  for (int dim = 0; dim < view.sizes_size(); ++dim)
    if (int64_t size = sizes[view.sizes(dim)];
        size == 0 || sizes[view.strides(dim)] != 0)
      bytes *= static_cast<double>(size);
  return bytes;
}

} // namespace

double findShareSent(proto::Collective::Kind kind, int64_t ranks) {
  if (kind == proto::Collective::SEND_NEXT ||
      kind == proto::Collective::BROADCAST)
    return 1;
  auto count = static_cast<double>(ranks);
  return (kind == proto::Collective::ALL_REDUCE ? 2 : 1) * (count - 1) / count;
}

SizedProgram::SizedProgram(const proto::Program &program,
                           std::span<const int64_t> symbols)
    : program(program), sizes(evaluateSizes(program, symbols)) {
  std::vector<int64_t> measured(program.measured());
  // One's typical value may depend on an earlier one's.
  for (bool changed = !measured.empty(); std::exchange(changed, false);) {
    for (const proto::Size &size : program.sizes())
      if (size.kind() == proto::Size::MEASURED && measured[size.lhs()] == 0 &&
          sizes[size.rhs()] != 0) {
        measured[size.lhs()] = sizes[size.rhs()];
        changed = true;
      }
    sizes = evaluateSizes(program, symbols, 0, measured);
  }
}

int64_t SizedProgram::countElements(const proto::View &view) const {
  return multiplyOut(view, sizes);
}

int64_t SizedProgram::countBytes(const proto::View &view) const {
  return multiplySizes(countElements(view), getElementBytes(view.type()));
}

int64_t SizedProgram::countBytes(const proto::Binding &binding) const {
  return multiplySizes(multiplyOut(binding, sizes),
                       getElementBytes(binding.type()));
}

int64_t SizedProgram::countCollectiveBytes(
    const proto::Function &function,
    const proto::Instruction &instruction) const {
  bool scatters =
      instruction.collective().kind() == proto::Collective::REDUCE_SCATTER;
  return countBytes(function.views(scatters ? instruction.inputs(0)
                                            : instruction.outputs(0)));
}

OpCost SizedProgram::countOpCost(const proto::Function &function,
                                 const proto::Instruction &instruction) const {
  if (instruction.has_collective() || instruction.has_move() ||
      instruction.has_wait())
    return {};
  auto touch = [&](int view) {
    return countTouched(function.views(view), sizes);
  };
  // A lookup touches only the rows that it names.
  if (instruction.has_embedding())
    return {.bytes = 2 * touch(instruction.outputs(0))};
  if (instruction.has_embedding_grad())
    return {.bytes = 3 * touch(instruction.inputs(0))};
  if (instruction.launch().combines_parts() && !instruction.outputs().empty())
    return {.bytes = touch(*instruction.outputs().rbegin())};
  OpCost cost;
  for (const auto *views : {&instruction.inputs(), &instruction.outputs()})
    for (int view : *views)
      cost.bytes += touch(view);
  if (!instruction.has_arithmetic() || instruction.inputs().empty())
    return cost;
  cost.kind = instruction.has_attention() ? OpCost::Kind::Attention
                                          : OpCost::Kind::Matmul;
  cost.operands = classify(function.views(instruction.inputs(0)).type());
  cost.flops = instruction.arithmetic().scale();
  for (int factor : instruction.arithmetic().factors())
    cost.flops *= static_cast<double>(sizes[factor]);
  for (int side : instruction.arithmetic().sides())
    cost.thinness += 1 / std::max(static_cast<double>(sizes[side]), 1.0);
  return cost;
}

} // namespace dsx
