// A schedule leaves it unsaid that work waits for its message; a program says
// so.

#include "codegen/ScheduleWriter.h"

using namespace mlir;

namespace dsx {
namespace {

using Step = proto::Schedule::Step;

void addStep(Step::Kind kind, const TableEntry &entry, int64_t stage,
             int64_t peer, proto::Schedule &schedule) {
  const char *function = entry.work == 'F'   ? "forward"
                         : entry.work == 'B' ? "backward"
                                             : "weight_grad";
  Step &step = *schedule.add_steps();
  step.set_kind(kind);
  step.set_function(function + std::to_string(stage));
  step.set_micro_batch(entry.microBatch);
  step.set_peer(static_cast<int32_t>(peer));
}

void addSteps(const TableEntry &entry, ArrayRef<int64_t> ranks,
              proto::Schedule &schedule) {
  int64_t stage = entry.stage, next = entry.getNextStage();
  if (entry.action == TableEntry::Action::Send)
    return addStep(Step::SEND, entry, stage, ranks[next], schedule);
  if (entry.action == TableEntry::Action::Receive)
    return addStep(Step::RECEIVE, entry, stage, ranks[stage], schedule);
  int64_t source = 2 * stage - next;
  if (entry.work != 'W' && source >= 0 && source < std::ssize(ranks) &&
      ranks[source] != ranks[stage])
    addStep(Step::WAIT, entry, source, ranks[source], schedule);
  addStep(Step::CALL, entry, stage, ranks[stage], schedule);
}

std::string describeStages(PipelineOp pipeline, int64_t rank) {
  std::string text;
  for (auto [stage, start] :
       llvm::enumerate(pipeline.getStarts().getAsValueRange<StringAttr>()))
    if (pipeline.getRanks()[stage] == rank)
      text += (text.empty() ? "stage " : " and stage ") +
              std::to_string(stage) + (start.empty() ? "" : " from ") +
              start.str();
  return text;
}

} // namespace

void writeSchedules(PipelineOp pipeline, proto::Interface &interface) {
  for (int64_t rank = 0; rank < pipeline.getNumRanks(); ++rank)
    interface.add_schedules()->set_stages(describeStages(pipeline, rank));
  for (ScheduleOp row : pipeline->getBlock()->getOps<ScheduleOp>()) {
    proto::Schedule &schedule =
        *interface.mutable_schedules(static_cast<int>(row.getRank()));
    schedule.set_timeline(row.getTimeline().str());
    schedule.set_idle_percent(static_cast<int32_t>(row.getIdlePercent()));
    schedule.set_peak_bytes(row.getPeakBytesAttr().getInt());
    for (const TableEntry &entry :
         row.parseSteps().value_or(std::vector<TableEntry>()))
      addSteps(entry, pipeline.getRanks(), schedule);
  }
}

} // namespace dsx
