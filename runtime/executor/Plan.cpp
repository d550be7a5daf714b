// Evaluates a function's shapes and makes the checks that need them.

#include "runtime/executor/Plan.h"

#include "runtime/executor/ArenaPlanner.h"
#include "runtime/program/Error.h"
#include "runtime/program/Sizes.h"
#include "runtime/program/Validation.h"
#include "runtime/transport/Mesh.h"

namespace dsx {
namespace {

bool isContiguous(const PlannedView &view) {
  int64_t expected = 1;
  for (size_t dim = view.sizes.size(); view.elements != 0 && dim-- > 0;) {
    if (view.sizes[dim] != 1 && view.strides[dim] != expected)
      return false;
    expected *= view.sizes[dim];
  }
  return true;
}

bool overlap(const PlannedView &lhs, const PlannedView &rhs) {
  return lhs.buffer == rhs.buffer &&
         std::max(lhs.begin, rhs.begin) < std::min(lhs.end, rhs.end);
}

class Planner {
public:
  Planner(const proto::Program &program, const proto::Function &function)
      : program(program), function(function) {}

  Plan run(std::span<const int64_t> symbols) {
    plan.sizes = evaluateSizes(program, symbols);
    for (const proto::Binding &binding : function.bindings()) {
      std::vector<int64_t> sizes = getSizes(binding.sizes());
      int64_t elements = countElements(sizes);
      plan.bindings.push_back({std::move(sizes), elements});
    }
    for (const proto::View &view : function.views())
      plan.views.push_back(planView(view));
    for (int index = 0; index < function.instructions_size(); ++index)
      if (function.instructions(index).has_collective())
        plan.transfers[index] = planTransfer(function.instructions(index));
    for (const Hazard &hazard : findHazards(function))
      if (overlap(plan.views[hazard.view], plan.views[hazard.collectiveView]))
        reportRace(function, hazard);
    ArenaLayout layout = planArena(findLifetimes());
    plan.offsets = std::move(layout.offsets);
    plan.arenaBytes = layout.bytes;
    return std::move(plan);
  }

private:
  int64_t getSize(int index) const {
    if (plan.sizes[index] < 0)
      fail("size ", index, " is negative: ", plan.sizes[index]);
    return plan.sizes[index];
  }

  std::vector<int64_t>
  getSizes(const google::protobuf::RepeatedField<int> &indices) const {
    std::vector<int64_t> sizes;
    sizes.reserve(indices.size());
    for (int index : indices)
      sizes.push_back(getSize(index));
    return sizes;
  }

  static int64_t countElements(const std::vector<int64_t> &sizes) {
    int64_t elements = 1;
    for (int64_t size : sizes)
      elements = multiplySizes(elements, size);
    return elements;
  }

  int64_t getBufferBytes(const proto::Buffer &buffer) const {
    if (buffer.has_binding())
      return multiplySizes(
          plan.bindings[buffer.binding()].elements,
          getElementBytes(function.bindings(buffer.binding()).type()));
    return buffer.has_bytes() ? getSize(buffer.bytes())
                              : std::ssize(buffer.literal());
  }

  PlannedView planView(const proto::View &view) const {
    PlannedView planned{
        view.buffer(),           view.type(), 0, 0, 0, getSizes(view.sizes()),
        getSizes(view.strides())};
    planned.elements = countElements(planned.sizes);
    if (planned.elements == 0)
      return planned;
    int64_t span = 1;
    for (size_t dim = 0; dim < planned.sizes.size(); ++dim)
      span = addSizes(
          span, multiplySizes(planned.sizes[dim] - 1, planned.strides[dim]));
    int64_t elementBytes = getElementBytes(view.type());
    planned.begin = getSize(view.offset());
    planned.end = addSizes(planned.begin, multiplySizes(span, elementBytes));
    int64_t available = getBufferBytes(function.buffers(view.buffer()));
    if (planned.end > available)
      fail("view ", plan.views.size(), " spans bytes ", planned.begin, " to ",
           planned.end, " of buffer ", view.buffer(), ", which has ",
           available);
    if (planned.begin % std::min<int64_t>(elementBytes, 8) != 0)
      fail("view ", plan.views.size(), " starts at byte ", planned.begin,
           ", in the middle of an element");
    return planned;
  }

  Transfer planTransfer(const proto::Instruction &instruction) const {
    const proto::Collective &collective = instruction.collective();
    int64_t ranks = program.interface().mesh(collective.axis()).ranks();
    bool gathers = collective.kind() == proto::Collective::ALL_GATHER;
    bool scatters = collective.kind() == proto::Collective::REDUCE_SCATTER;
    std::string label = concat(getCollectiveName(collective.kind()), " of ",
                               collective.label());

    const PlannedView &output = plan.views[instruction.outputs(0)];
    int64_t whole = multiplySizes(output.elements, scatters ? ranks : 1);
    if (!isContiguous(output) || (gathers && whole % ranks != 0))
      fail("the output of the ", label, " is not contiguous or does not split");
    for (int index : instruction.inputs()) {
      const PlannedView &input = plan.views[index];
      int64_t expected = gathers ? whole / ranks : whole;
      if (!isContiguous(input) || input.elements != expected)
        fail("the input of the ", label, " must be ", expected,
             " contiguous elements; it has ", input.elements);
      if (overlap(input, output) &&
          (input.begin != output.begin || input.end != output.end))
        fail("the input and the output of the ", label, " overlap");
    }
    return {collective.kind(), output.type, nullptr, nullptr, whole, label};
  }

  std::vector<Lifetime> findLifetimes() const {
    std::vector<Lifetime> lifetimes(function.buffers_size(), {0, -1, -1});
    for (int index = 0; index < function.instructions_size(); ++index) {
      const proto::Instruction *user = &function.instructions(index);
      if (user->has_wait())
        user = &function.instructions(user->wait().instruction());
      for (const auto *views : {&user->inputs(), &user->outputs()}) {
        for (int view : *views) {
          int buffer = function.views(view).buffer();
          if (!function.buffers(buffer).has_bytes())
            continue;
          if (lifetimes[buffer].first < 0)
            lifetimes[buffer] = {getBufferBytes(function.buffers(buffer)),
                                 index, index};
          lifetimes[buffer].last = index;
        }
      }
    }
    return lifetimes;
  }

  const proto::Program &program;
  const proto::Function &function;
  Plan plan;
};

} // namespace

Plan makePlan(const proto::Program &program, const proto::Function &function,
              std::span<const int64_t> symbols) {
  try {
    return Planner(program, function).run(symbols);
  } catch (const Error &error) {
    std::string values;
    for (size_t index = 0; index < symbols.size(); ++index)
      values += concat(index ? ", s" : " with s", index, "=", symbols[index]);
    fail("cannot run ", function.name(), values, ": ", error.what());
  }
}

} // namespace dsx
