// Evaluates a function's shapes and makes the checks that need them.

#include "runtime/executor/Plan.h"

#include "runtime/executor/Exchange.h"
#include "runtime/program/ArenaPlanner.h"
#include "runtime/program/Error.h"
#include "runtime/program/Names.h"
#include "runtime/program/Sizes.h"
#include "runtime/program/Validation.h"
#include "runtime/transport/Mesh.h"

namespace dsx {
namespace {

int64_t countElements(const std::vector<int64_t> &sizes) {
  int64_t elements = 1;
  for (int64_t size : sizes)
    elements = multiplySizes(elements, size);
  return elements;
}

bool overlap(const PlannedView &lhs, const PlannedView &rhs) {
  return lhs.buffer == rhs.buffer &&
         std::max(lhs.begin, rhs.begin) < std::min(lhs.end, rhs.end);
}

Transfer planByRows(proto::Collective::Kind kind, const PlannedView &whole,
                    const PlannedView &output, const std::string &label) {
  if (!isContiguous(whole) || !isContiguous(output) ||
      (kind == proto::Collective::REDUCE_SCATTER && overlap(whole, output)))
    fail("the tensors of the ", label, " must be contiguous and apart");
  Transfer transfer{kind, output.type, nullptr, nullptr, whole.elements, label};
  if (whole.elements != 0) {
    transfer.rows = whole.sizes[0];
    transfer.granule = whole.sizes[2];
  }
  return transfer;
}

class Planner {
public:
  Planner(const proto::Program &program, const proto::Function &function,
          std::vector<int64_t> sizes)
      : program(program), function(function) {
    plan.sizes = std::move(sizes);
  }

  Plan run() {
    Extents extents(function, plan.sizes);
    for (const proto::Binding &binding : function.bindings())
      plan.bindings.push_back(extents.planBinding(binding));
    for (int index = 0; index < function.views_size(); ++index)
      plan.views.push_back(extents.planView(index));
    for (int index = 0; index < function.instructions_size(); ++index)
      if (const proto::Instruction &each = function.instructions(index);
          each.has_collective())
        plan.transfers[index] = planTransfer(
            program, each.collective(),
            each.inputs().empty() ? nullptr : &plan.views[each.inputs(0)],
            plan.views[each.outputs(0)]);
      else if (each.has_move())
        checkMove(each);
    for (const Hazard &hazard : findHazards(function))
      if (overlap(plan.views[hazard.view], plan.views[hazard.collectiveView]))
        reportRace(function, hazard);
    std::vector<Lifetime> lifetimes = findLifetimes(function, plan.sizes);
    markMeasured(lifetimes);
    ArenaLayout layout = planArena(lifetimes);
    plan.offsets = std::move(layout.offsets);
    plan.arenaBytes = layout.bytes;
    return std::move(plan);
  }

private:
  void markMeasured(const std::vector<Lifetime> &lifetimes) {
    std::vector<bool> &measured = plan.measuredSizes;
    for (const proto::Size &size : program.sizes()) {
      bool combines =
          size.kind() >= proto::Size::ADD && size.kind() <= proto::Size::MAX;
      measured.push_back(combines ? measured[size.lhs()] || measured[size.rhs()]
                                  : size.kind() == proto::Size::MEASURED);
    }
    auto isMeasured = [&](int size) { return measured[size]; };
    for (int index = 0; index < function.buffers_size(); ++index) {
      const proto::Buffer &buffer = function.buffers(index);
      if (buffer.has_bytes() && measured[buffer.bytes()])
        plan.measuredBuffers[index] = lifetimes[index].last;
    }
    for (const proto::View &view : function.views())
      plan.measuredViews.push_back(
          measured[view.offset()] ||
          std::ranges::any_of(view.sizes(), isMeasured) ||
          std::ranges::any_of(view.strides(), isMeasured));
  }

  void checkMove(const proto::Instruction &instruction) const {
    const PlannedView &from = plan.views[instruction.inputs(0)];
    const PlannedView &to = plan.views[instruction.outputs(0)];
    if (!isContiguous(from) || !isContiguous(to) ||
        from.end - from.begin != to.end - to.begin)
      fail("the tensors of a move must be contiguous and of one size");
  }

  const proto::Program &program;
  const proto::Function &function;
  Plan plan;
};

} // namespace

bool isContiguous(const PlannedView &view) {
  int64_t expected = 1;
  for (size_t dim = view.sizes.size(); view.elements != 0 && dim-- > 0;) {
    if (view.sizes[dim] != 1 && view.strides[dim] != expected)
      return false;
    expected *= view.sizes[dim];
  }
  return true;
}

Transfer planTransfer(const proto::Program &program,
                      const proto::Collective &collective,
                      const PlannedView *input, const PlannedView &output) {
  int64_t ranks = program.interface().mesh(collective.axis()).ranks();
  proto::Collective::Kind kind = collective.kind();
  bool gathers = kind == proto::Collective::ALL_GATHER;
  bool scatters = kind == proto::Collective::REDUCE_SCATTER;
  std::string label = concat(nameCollective(kind), " of ", collective.label());

  const PlannedView &source = input ? *input : output;
  if (isExchange(kind)) {
    if (!isContiguous(source) || !isContiguous(output) ||
        overlap(source, output))
      fail("the tensors of the ", label, " must be contiguous and apart");
    int64_t elements = std::max(source.elements, output.elements);
    return {kind, output.type, nullptr, nullptr, elements, label};
  }
  if (collective.by_rows())
    return planByRows(kind, scatters ? source : output, output, label);
  int64_t whole = multiplySizes(output.elements, scatters ? ranks : 1);
  if (!isContiguous(output) || (gathers && whole % ranks != 0))
    fail("the output of the ", label, " is not contiguous or does not split");
  int64_t expected = gathers ? whole / ranks : whole;
  if (input && (!isContiguous(source) || source.elements != expected))
    fail("the input of the ", label, " must be ", expected,
         " contiguous elements; it has ", source.elements);
  if (overlap(source, output) &&
      (source.begin != output.begin || source.end != output.end))
    fail("the input and the output of the ", label, " overlap");
  return {kind, output.type, nullptr, nullptr, whole, label};
}

int64_t Extents::getSize(int index) const {
  if (values[index] < 0)
    fail("size ", index, " is negative: ", values[index]);
  return values[index];
}

std::vector<int64_t>
Extents::getSizes(const google::protobuf::RepeatedField<int> &indices) const {
  std::vector<int64_t> sizes;
  sizes.reserve(indices.size());
  for (int index : indices)
    sizes.push_back(getSize(index));
  return sizes;
}

PlannedBinding Extents::planBinding(const proto::Binding &binding) const {
  std::vector<int64_t> sizes = getSizes(binding.sizes());
  int64_t elements = countElements(sizes);
  return {std::move(sizes), elements};
}

int64_t Extents::getBufferBytes(int index) const {
  const proto::Buffer &buffer = function.buffers(index);
  if (buffer.has_binding()) {
    const proto::Binding &binding = function.bindings(buffer.binding());
    return multiplySizes(planBinding(binding).elements,
                         getElementBytes(binding.type()));
  }
  return buffer.has_bytes() ? getSize(buffer.bytes())
                            : std::ssize(buffer.literal());
}

PlannedView Extents::planView(int index) const {
  const proto::View &view = function.views(index);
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
  int64_t available = getBufferBytes(view.buffer());
  if (planned.end > available)
    fail("view ", index, " spans bytes ", planned.begin, " to ", planned.end,
         " of buffer ", view.buffer(), ", which has ", available);
  if (planned.begin % std::min<int64_t>(elementBytes, 8) != 0)
    fail("view ", index, " starts at byte ", planned.begin,
         ", in the middle of an element");
  return planned;
}

Plan makePlan(const proto::Program &program, const proto::Function &function,
              std::span<const int64_t> symbols, int rank) {
  try {
    return Planner(program, function, evaluateSizes(program, symbols, rank))
        .run();
  } catch (const Error &error) {
    std::string values;
    for (size_t index = 0; index < symbols.size(); ++index)
      values += concat(index ? ", s" : " with s", index, "=", symbols[index]);
    fail("cannot run ", function.name(), values, ": ", error.what());
  }
}

} // namespace dsx
