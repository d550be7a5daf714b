// Verifiers and queries of pipelines and their schedules.

#include "dialect/Ops.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace dsx {

PipelineOp findPipeline(Operation *op) {
  auto module =
      isa<ModuleOp>(op) ? cast<ModuleOp>(op) : op->getParentOfType<ModuleOp>();
  if (!module)
    return nullptr;
  auto pipelines = module.getOps<PipelineOp>();
  return pipelines.empty() ? nullptr : *pipelines.begin();
}

LogicalResult PipelineOp::verify() {
  constexpr int64_t mostStages = 1 << 13, longestTime = int64_t{1} << 50;
  if (findPipeline(*this) != *this)
    return emitOpError("is the module's second");
  int64_t stages = getNumStages();
  if (stages < 1 || stages > mostStages || std::ssize(getStarts()) != stages ||
      llvm::any_of(getRanks(),
                   [&](int64_t rank) { return rank < 0 || rank >= stages; }))
    return emitOpError("needs a rank and a start for each stage");
  auto isWrong = [](int64_t time) { return time < 0 || time > longestTime; };
  std::optional<ArrayRef<int64_t>> times = getNanoseconds();
  if (times ? std::ssize(*times) != 4 * stages || llvm::any_of(*times, isWrong)
            : getFixed())
    return emitOpError("needs 4 times for each stage");
  return success();
}

std::string ScheduleEntry::str() const {
  std::string text = action == Action::Compute ? ""
                     : action == Action::Send  ? ">"
                                               : "<";
  return text + work + std::to_string(stage) + "." + std::to_string(microBatch);
}

std::optional<std::vector<ScheduleEntry>> ScheduleOp::parseSteps() {
  SmallVector<StringRef> words;
  llvm::SplitString(getSteps(), words);
  std::vector<ScheduleEntry> entries;
  for (StringRef word : words) {
    ScheduleEntry &entry = entries.emplace_back();
    if (word.consume_front(">"))
      entry.action = ScheduleEntry::Action::Send;
    else if (word.consume_front("<"))
      entry.action = ScheduleEntry::Action::Receive;
    if (word.empty() || !StringRef("FBW").contains(word.front()))
      return std::nullopt;
    entry.work = word.front();
    auto [stage, microBatch] = word.drop_front().split('.');
    if (stage.getAsInteger(10, entry.stage) ||
        microBatch.getAsInteger(10, entry.microBatch))
      return std::nullopt;
  }
  return entries;
}

LogicalResult ScheduleOp::verify() {
  PipelineOp pipeline = findPipeline(*this);
  if (!pipeline || !pipeline->isBeforeInBlock(*this) ||
      getRankAttr().getInt() >= pipeline.getNumRanks())
    return emitOpError("must follow a dsx.pipeline that has its rank");
  std::optional<std::vector<ScheduleEntry>> entries = parseSteps();
  if (!entries)
    return emitOpError("needs steps such as \"<F0.3 F1.3 B1.3 >B1.3\"");
  for (const ScheduleEntry &entry : *entries) {
    bool computes = entry.action == ScheduleEntry::Action::Compute;
    int64_t reached = computes ? entry.stage : entry.getNextStage();
    if (entry.stage >= pipeline.getNumStages() || reached < 0 ||
        reached >= pipeline.getNumStages())
      return emitOpError("has no stage for ") << entry.str();
  }
  return success();
}

void ReceiveOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  setName(getResult(), "message" + std::to_string(getIndex()));
}

} // namespace dsx
