// Decides what can be replayed, and when.

#include "runtime/executor/Replays.h"

#include <algorithm>

namespace dsx {

/// They let libraries set themselves up, and keep rare shapes from being
/// recorded.
constexpr int kCallsBeforeRecording = 2;
/// Each micro-batch that a pipeline has in flight has an activation buffer of
/// its own.
constexpr size_t kMostSituations = 64;
/// Fewer instructions start sooner one by one.
constexpr size_t kShortestGraphSegment = 3;

bool Replays::lasts(const proto::Binding &binding) {
  switch (binding.role()) {
  case proto::Binding::ACTIVATIONS:
  case proto::Binding::WEIGHTS:
  case proto::Binding::GRADIENTS:
  case proto::Binding::DEFERRED:
  case proto::Binding::WEIGHT_COPY:
  case proto::Binding::NARROWED:
  case proto::Binding::CARRIED:
  case proto::Binding::BIN_WIDTH:
    return !binding.measured() && !binding.offloaded();
  default:
    return false;
  }
}

/// Whether its action surely neither reads the seed nor waits for the device.
static bool hasFixedAction(const proto::Instruction &instruction,
                           const Plan &plan) {
  auto isMeasured = [&](int size) { return plan.measuredSizes[size]; };
  switch (instruction.action_case()) {
  case proto::Instruction::kCopy:
  case proto::Instruction::kMatmul:
  case proto::Instruction::kEmbedding:
    return true;
  case proto::Instruction::kLaunch:
    return !instruction.launch().random() &&
           std::ranges::none_of(instruction.launch().scalars(), isMeasured);
  case proto::Instruction::kAttention:
    return instruction.attention().dropout() == 0 &&
           !instruction.attention().has_structure();
  case proto::Instruction::kDispatch:
    return instruction.dispatch().op().starts_with("aten::convolution") ||
           instruction.dispatch().op().starts_with("aten::_scaled_mm");
  default:
    return false;
  }
}

static bool isReplayable(const proto::Function &function,
                         const proto::Instruction &instruction,
                         const Plan &plan) {
  auto staysPut = [&](int view) {
    int index = function.views(view).buffer();
    const proto::Buffer &buffer = function.buffers(index);
    return !plan.measuredViews[view] && !plan.measuredBuffers.contains(index) &&
           (!buffer.has_binding() ||
            Replays::lasts(function.bindings(buffer.binding())));
  };
  return hasFixedAction(instruction, plan) && !instruction.has_measures() &&
         std::ranges::all_of(instruction.inputs(), staysPut) &&
         std::ranges::all_of(instruction.outputs(), staysPut);
}

static GraphSegments findGraphSegments(const proto::Function &function,
                                       const Replays::ReplayKey &situation) {
  GraphSegments graphSegments;
  std::vector<int> run;
  auto close = [&] {
    if (run.size() >= kShortestGraphSegment)
      graphSegments[run.front()] = {run, nullptr};
    run.clear();
  };
  for (int index = 0; index < function.instructions_size(); ++index) {
    const proto::Instruction &instruction = function.instructions(index);
    if (instruction.has_when() && !situation.conditions[instruction.when()])
      continue;
    if (isReplayable(function, instruction, *situation.plan))
      run.push_back(index);
    else
      close();
  }
  close();
  return graphSegments;
}

std::shared_ptr<GraphSegments> Replays::find(const proto::Function &function,
                                             ReplayKey situation) {
  std::scoped_lock lock(mutex);
  auto found = std::ranges::find(entries, situation, &Entry::situation);
  if (found != entries.end())
    entries.splice(entries.begin(), entries, found);
  else
    entries.push_front({std::move(situation), 0, nullptr});
  if (entries.size() > kMostSituations)
    entries.pop_back();
  Entry &entry = entries.front();
  if (!entry.graphSegments && entry.calls++ == kCallsBeforeRecording)
    entry.graphSegments = std::make_shared<GraphSegments>(
        findGraphSegments(function, entry.situation));
  return entry.graphSegments;
}

} // namespace dsx
