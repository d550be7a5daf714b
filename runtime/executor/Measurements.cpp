// A buffer of a measured size is allocated at its first use.

#include "runtime/executor/Measurements.h"

#include "runtime/program/Error.h"
#include "runtime/program/Sizes.h"

#include <numeric>

namespace dsx {

Measurements::Measurements(const proto::Program &program,
                           const proto::Function &function, const Plan &plan,
                           const Call &call, int rank, Backend &backend)
    : outcome{call.measured, {}}, program(program), function(function),
      plan(plan), call(call), rank(rank), backend(backend) {
  outcome.measured.resize(program.measured());
  if (!call.measured.empty())
    evaluate();
}

void Measurements::evaluate() {
  sizes = evaluateSizes(program, call.symbols, rank, outcome.measured);
}

void Measurements::measure(int index, std::span<const int64_t> counts) {
  outcome.measured[index] =
      std::accumulate(counts.begin(), counts.end(), int64_t{0}, addSizes);
  evaluate();
}

const PlannedView &Measurements::planView(int index) {
  return views.emplace_back(Extents(function, getSizes()).planView(index));
}

std::optional<std::byte *> Measurements::findMemory(int index) {
  const proto::Buffer &buffer = function.buffers(index);
  int binding = buffer.binding();
  bool isMeasuredBinding =
      buffer.has_binding() && function.bindings(binding).measured();
  if (!isMeasuredBinding && !plan.measuredBuffers.contains(index))
    return std::nullopt;
  int64_t bytes = Extents(function, getSizes()).getBufferBytes(index);
  if (!isMeasuredBinding) {
    if (!temporaries.contains(index))
      temporaries[index] = backend.allocate(bytes);
    return temporaries[index].get();
  }
  if (const std::optional<BoundTensor> &given = call.bindings[binding]) {
    if (given->elements < bytes)
      fail("saved activations must be ", bytes, " bytes but are ",
           given->elements);
    return given->data;
  }
  if (!function.bindings(binding).written())
    fail("saved activations of a measured size are needed but absent");
  if (!outcome.activationBuffers.contains(binding))
    outcome.activationBuffers[binding] = {backend.allocate(bytes), bytes};
  return outcome.activationBuffers[binding].memory.get();
}

void Measurements::finish(int instruction) {
  views.clear();
  std::erase_if(temporaries, [&](const auto &entry) {
    return plan.measuredBuffers.at(entry.first) <= instruction;
  });
}

} // namespace dsx
