// Reads each instruction's effort off the shapes of its views.

#include "runtime/program/Effort.h"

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

Effort::Operands classify(proto::ElementType type) {
  if (type == proto::F8_E4M3 || type == proto::F8_E5M2)
    return Effort::Operands::Fp8;
  if (type == proto::BF16)
    return Effort::Operands::Bf16;
  return type == proto::F16 ? Effort::Operands::Fp16 : Effort::Operands::Fp32;
}

class Counter {
public:
  Counter(const SizedProgram &sized, const proto::Function &function,
          const proto::Instruction &instruction)
      : sizes(sized.sizes), function(function), instruction(instruction) {}

  Effort count() const {
    if (instruction.has_collective() || instruction.has_move() ||
        instruction.has_wait())
      return {};
    // A lookup touches only the rows that it names.
    if (instruction.has_embedding())
      return {.bytes = 2 * countTouched(output())};
    if (instruction.has_embedding_grad())
      return {.bytes = 3 * countTouched(input(0))};
    Effort effort = countArithmetic();
    for (const auto *views : {&instruction.inputs(), &instruction.outputs()})
      for (int view : *views)
        effort.bytes += countTouched(function.views(view));
    return effort;
  }

private:
  const proto::View &input(int index) const {
    return function.views(instruction.inputs(index));
  }
  const proto::View &output() const {
    return function.views(instruction.outputs(0));
  }
  double countElements(const proto::View &view) const {
    return static_cast<double>(multiplyOut(view, sizes));
  }
  /// A negative `dim` counts from the end.
  double getSide(const proto::View &view, int dim) const {
    int index = dim < 0 ? view.sizes_size() + dim : dim;
    bool exists = index >= 0 && index < view.sizes_size();
    return exists ? std::max(static_cast<double>(sizes[view.sizes(index)]), 1.0)
                  : 1;
  }

  double countTouched(const proto::View &view) const {
    auto bytes = static_cast<double>(getElementBytes(view.type()));
    for (int dim = 0; dim < view.sizes_size(); ++dim)
      if (int64_t size = sizes[view.sizes(dim)];
          size == 0 || sizes[view.strides(dim)] != 0)
        bytes *= static_cast<double>(size);
    return bytes;
  }

  /// `results` sums of `terms` each, in matrices of `rows` and `columns`.
  Effort multiply(double results, double rows, double columns,
                  double terms) const {
    return {Effort::Kind::Product, 2 * results * terms, 0,
            classify(input(0).type()), 1 / rows + 1 / columns + 1 / terms};
  }

  Effort attend() const {
    const proto::Attention &attention = instruction.attention();
    int first = attention.backward() ? 3 : 0;
    const proto::View &query = input(first), &value = input(first + 2);
    double keys = getSide(value, 2);
    double scores = countElements(query) / getSide(query, 3) * keys;
    // The backward finds the scores again, and has four products of its own.
    double flops = 2 * scores * (getSide(query, 3) + getSide(value, 3)) *
                   (attention.backward() ? 2.5 : 1) /
                   (attention.causal() ? 2 : 1);
    return {Effort::Kind::Attention, flops, 0, classify(query.type()),
            1 / keys};
  }

  Effort convolve(const proto::View &image, const proto::View &weight,
                  double products) const {
    double filters = getSide(weight, 0), results = countElements(image);
    return multiply(products * results, std::max(results / filters, 1.0),
                    filters, std::max(countElements(weight) / filters, 1.0));
  }

  Effort countArithmetic() const {
    if (instruction.inputs_size() < 2 || instruction.outputs().empty())
      return {};
    if (instruction.has_attention())
      return attend();
    const std::string &op = instruction.dispatch().op();
    if (op == "aten::convolution")
      return convolve(output(), input(1), 1);
    if (op == "aten::convolution_backward" && instruction.inputs_size() > 2)
      return convolve(input(0), input(2), 2);

    double results = countElements(output());
    double rows = getSide(output(), -2), columns = getSide(output(), -1);
    double terms = getSide(input(0), -1);
    if (instruction.has_matmul() || op == "aten::_scaled_mm")
      return multiply(results, rows, columns, terms);
    proto::Experts::Kind kind = instruction.experts().kind();
    if (kind == proto::Experts::GROUPED_MATMUL)
      return multiply(results, std::max(rows / getSide(input(1), 0), 1.0),
                      columns, terms);
    if (kind == proto::Experts::GROUPED_MATMUL_GRAD)
      return multiply(results, rows, columns,
                      getSide(input(0), 0) / getSide(output(), 0));
    return {};
  }

  std::span<const int64_t> sizes;
  const proto::Function &function;
  const proto::Instruction &instruction;
};

} // namespace

SizedProgram::SizedProgram(const proto::Program &program,
                           std::span<const int64_t> symbols)
    : program(program), sizes(evaluateSizes(program, symbols)) {
  std::vector<int64_t> measured(program.measured());
  for (const proto::Size &size : program.sizes())
    if (size.kind() == proto::Size::MEASURED)
      measured[size.lhs()] = sizes[size.rhs()];
  if (!measured.empty())
    sizes = evaluateSizes(program, symbols, 0, measured);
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

Effort SizedProgram::countEffort(const proto::Function &function,
                                 const proto::Instruction &instruction) const {
  return Counter(*this, function, instruction).count();
}

} // namespace dsx
