// How the work of a pipeline depends on other work.

#include "passes/pipeline/Schedule.h"

#include "runtime/program/Error.h"

#include <array>

namespace dsx {

std::string describe(const Work &work) {
  constexpr std::array kNames{"forward", "backward", "input gradient",
                              "weight gradient"};
  return concat("the ", kNames[static_cast<size_t>(work.kind)], " of stage ",
                work.stage, " on micro-batch ", work.microBatch);
}

std::string describe(const Step &step) {
  constexpr std::array kVerbs{"compute ", "send ", "receive "};
  return kVerbs[static_cast<size_t>(step.kind)] + describe(step.work);
}

std::vector<Work> Schedule::listWork(int stage, int microBatch) const {
  std::vector<Work> all{{Work::Kind::Forward, stage, microBatch}};
  if (backward)
    all.push_back({*backward, stage, microBatch});
  if (backward == Work::Kind::InputGrad)
    all.push_back({Work::Kind::WeightGrad, stage, microBatch});
  return all;
}

std::optional<int> Schedule::findConsumer(const Work &work) const {
  int next = work.stage + (work.kind == Work::Kind::Forward ? 1 : -1);
  if (work.kind == Work::Kind::WeightGrad || next < 0 || next >= countStages())
    return std::nullopt;
  return next;
}

std::vector<Work> Schedule::listNeeds(const Work &work) const {
  auto [kind, stage, microBatch] = work;
  if (kind == Work::Kind::WeightGrad)
    return {{Work::Kind::InputGrad, stage, microBatch}};
  std::vector<Work> needs;
  if (kind != Work::Kind::Forward)
    needs.push_back({Work::Kind::Forward, stage, microBatch});
  int source = stage + (kind == Work::Kind::Forward ? -1 : 1);
  if (source >= 0 && source < countStages())
    needs.push_back({kind, source, microBatch});
  return needs;
}

} // namespace dsx
