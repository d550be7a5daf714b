// Converts schedules to and from their entries in the IR.

#include "passes/pipeline/ScheduleOps.h"

using namespace mlir;

namespace dsx {

std::optional<ScheduleKind> getScheduleKind(PipelineOp pipeline) {
  std::optional<ScheduleKind> kind = parseScheduleKind(pipeline.getSchedule());
  if (kind && llvm::equal(pipeline.getRanks(),
                          placeStages(*kind, pipeline.getNumRanks())))
    return kind;
  pipeline.emitOpError("does not have the stages of a schedule named ")
      << pipeline.getScheduleAttr();
  return std::nullopt;
}

int chooseMicroBatches(PipelineOp pipeline, int64_t asked) {
  return static_cast<int>(asked > 0 ? asked : 2 * pipeline.getNumRanks());
}

// Step::Kind and ScheduleEntry::Action list the same in the same order.

std::string printSteps(ArrayRef<Step> steps) {
  std::string text;
  for (const auto &[kind, work] : steps)
    text += (text.empty() ? "" : " ") +
            ScheduleEntry{static_cast<ScheduleEntry::Action>(kind),
                          "FBBW"[static_cast<int>(work.kind)],
                          static_cast<uint16_t>(work.stage),
                          static_cast<uint16_t>(work.microBatch)}
                .str();
  return text;
}

Schedule readSchedule(PipelineOp pipeline, ScheduleKind kind) {
  using enum Work::Kind;
  Schedule schedule;
  schedule.rankOfStage = placeStages(kind, pipeline.getNumRanks());
  schedule.steps.resize(pipeline.getNumRanks());
  Work::Kind backward = splitsBackward(kind) ? InputGrad : Backward;
  for (ScheduleOp row : pipeline->getBlock()->getOps<ScheduleOp>()) {
    for (ScheduleEntry entry :
         row.parseSteps().value_or(std::vector<ScheduleEntry>())) {
      Work work{entry.work == 'F'   ? Forward
                : entry.work == 'B' ? backward
                                    : WeightGrad,
                entry.stage, entry.microBatch};
      schedule.steps[row.getRank()].push_back(
          {static_cast<Step::Kind>(entry.action), work});
      schedule.microBatches =
          std::max(schedule.microBatches, work.microBatch + 1);
      if (work.kind != Forward)
        schedule.backward = backward;
    }
  }
  return schedule;
}

} // namespace dsx
