// Estimates what each stage costs, then makes the schedule and simulates it.

#include "passes/Passes.h"
#include "passes/analysis/Costs.h"
#include "passes/pipeline/ScheduleOps.h"

#include "mlir/IR/Builders.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_SCHEDULESTAGES
#include "passes/Passes.h.inc"

namespace {

/// The first three of a stage's `nanoseconds`. The fourth is its message's.
constexpr std::array<StringRef, 3> timedKinds{"forward", "backward",
                                              "weight_grad"};
constexpr size_t timesPerStage = 4;

void estimate(PipelineOp pipeline, const std::string &rates,
              ArrayRef<int64_t> hints) {
  auto module = pipeline->getParentOfType<ModuleOp>();
  CostModel costs(rates, hints);
  SmallVector<int64_t> times(timesPerStage * pipeline.getNumStages());
  for (FuncOp function : module.getOps<FuncOp>()) {
    const auto *kind = llvm::find(timedKinds, function.getKind());
    std::optional<int64_t> stage = function.getNumber();
    if (kind == timedKinds.end() || !stage)
      continue;
    int64_t *own = &times[timesPerStage * *stage], sending = 0;
    for (Operation &op : *function.getBody()) {
      own[kind - timedKinds.begin()] += costs.getTime(&op);
      if (auto send = dyn_cast<SendOp>(op))
        sending += costs.getSendTime(send.getValue());
    }
    own[timedKinds.size()] = std::max(own[timedKinds.size()], sending);
  }
  pipeline.setNanoseconds(ArrayRef(times));
}

std::vector<StageCosts> readCosts(PipelineOp pipeline) {
  std::vector<StageCosts> costs;
  for (ArrayRef<int64_t> times = pipeline.getNanosecondsAttr(); !times.empty();
       times = times.drop_front(timesPerStage)) {
    auto time = [&](size_t index) { return static_cast<double>(times[index]); };
    costs.push_back({time(0), time(1), time(2), time(3)});
  }
  return costs;
}

/// A module without functions asks only for a schedule, and gets a whole one.
bool trains(ModuleOp module) {
  auto functions = module.getOps<FuncOp>();
  return functions.empty() || llvm::any_of(functions, [](FuncOp function) {
           return function.getKind() == "backward";
         });
}

struct ScheduleStagesPass : impl::ScheduleStagesBase<ScheduleStagesPass> {
  using Base::Base;

  void runOnOperation() override {
    constexpr int timelineWidth = 96;
    ModuleOp module = getOperation();
    PipelineOp pipeline = findPipeline(module);
    if (!pipeline)
      return;
    std::optional<ScheduleKind> kind = getScheduleKind(pipeline);
    if (!kind)
      return signalPassFailure();
    if (!pipeline.getFixed())
      estimate(pipeline, rates, llvm::to_vector(hints));
    std::vector<StageCosts> costs = readCosts(pipeline);
    Schedule schedule = makeSchedule(*kind, pipeline.getNumRanks(),
                                     chooseMicroBatches(pipeline, microBatches),
                                     costs, trains(module));
    Simulation simulation = simulate(schedule, costs);
    std::vector<std::string> rows =
        drawTimeline(schedule, simulation, timelineWidth);

    for (ScheduleOp old : llvm::to_vector(module.getOps<ScheduleOp>()))
      old.erase();
    OpBuilder builder(&getContext());
    builder.setInsertionPointAfter(pipeline);
    for (auto [rank, usage] : llvm::enumerate(simulation.ranks)) {
      double idle =
          simulation.duration > 0 ? 1 - usage.busy / simulation.duration : 0;
      ScheduleOp::create(builder, pipeline.getLoc(), rank,
                         printSteps(schedule.steps[rank]), rows[rank],
                         std::lround(100 * idle));
    }
  }
};

} // namespace
} // namespace dsx
