// Finds out from the instructions which counts can be read early.

#include "runtime/executor/HostCounts.h"

#include <algorithm>

namespace dsx {

void HostCounts::findSpans() {
  auto noteUse = [&](int view, int index) {
    if (!plan.measuredViews[view])
      spans[view].used = index;
  };
  for (int index = 0; index < function.instructions_size(); ++index) {
    const proto::Instruction &instruction = function.instructions(index);
    if (instruction.has_when() && !conditions[instruction.when()])
      continue;
    if (instruction.has_measures())
      noteUse(instruction.inputs(0), index);
    if (instruction.has_collective() && instruction.inputs_size() == 3)
      for (int operand : {1, 2})
        noteUse(instruction.inputs(operand), index);
  }
  std::multimap<int, int> byBuffer;
  for (const auto &[view, span] : spans)
    byBuffer.emplace(function.views(view).buffer(), view);
  for (int index = 0; index < function.instructions_size(); ++index) {
    const proto::Instruction &instruction = function.instructions(index);
    // What a collective or a move writes is there once it has been awaited.
    int writer =
        instruction.has_wait() ? instruction.wait().instruction() : index;
    for (int output : function.instructions(writer).outputs()) {
      auto [first, last] =
          byBuffer.equal_range(function.views(output).buffer());
      for (; first != last; ++first) {
        const PlannedView &own = plan.views[first->second];
        if (plan.measuredViews[output] || (plan.views[output].begin < own.end &&
                                           own.begin < plan.views[output].end))
          spans[first->second].written = index;
      }
    }
  }
}

std::vector<int64_t> HostCounts::read(int view, int instruction) {
  if (auto found = known.find(view); found != known.end())
    return found->second;
  const PlannedView &planned = plan.views[view];
  if (const proto::Buffer &buffer = function.buffers(planned.buffer);
      buffer.has_literal() && planned.type == proto::I64 &&
      !plan.measuredViews[view] && isContiguous(planned)) {
    std::vector<int64_t> numbers(planned.elements);
    buffer.literal().copy(reinterpret_cast<char *>(numbers.data()),
                          numbers.size() * sizeof(int64_t), planned.begin);
    if (std::ranges::none_of(numbers, [](int64_t each) { return each < 0; }))
      return numbers;
  }
  if (spans.empty())
    findSpans();
  std::vector<int> views;
  for (const auto &[other, span] : spans)
    if (span.written < instruction && instruction <= span.used &&
        !known.contains(other))
      views.push_back(other);
  std::vector<Operand> operands;
  operands.reserve(views.size() + 1);
  for (int each : views)
    operands.push_back(locate(each));
  bool isKept = std::ranges::count(views, view) > 0;
  if (!isKept)
    operands.push_back(locate(view));
  std::vector<std::vector<int64_t>> numbers = backend.read(operands);
  for (size_t index = 0; index < views.size(); ++index)
    known[views[index]] = std::move(numbers[index]);
  return isKept ? known[view] : std::move(numbers.back());
}

} // namespace dsx
