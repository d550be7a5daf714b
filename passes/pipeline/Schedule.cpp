// Makes schedules: first the order of each rank's work, and then its messages.
//
// Some orders are known only for certain counts of micro-batches. They are made
// for the next such count, and the work of the extra ones is left out: a part
// of an order that cannot deadlock cannot either.

#include "passes/pipeline/Schedule.h"

#include "runtime/program/Error.h"

#include <algorithm>
#include <array>
#include <tuple>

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

namespace {

using enum Work::Kind;

/// One rank's work. Each kind of work on a stage takes the micro-batches in
/// turn, so an order need only say which kind comes next.
class Order {
public:
  Order(const Schedule &schedule, int rank) : schedule(schedule) {
    for (int stage = 0; stage < schedule.countStages(); ++stage)
      if (schedule.rankOfStage[stage] == rank)
        stages.push_back(stage);
  }

  /// `chunk` counts the rank's own stages.
  struct Turn {
    Work::Kind kind;
    int chunk = 0;
  };

  void repeat(int times, std::initializer_list<Turn> turns) {
    for (int time = 0; time < times; ++time)
      for (auto [kind, chunk] : turns)
        if (int number = taken[{kind, chunk}]++;
            number < schedule.microBatches &&
            (kind == Forward || schedule.backward))
          steps.push_back({Step::Kind::Compute, {kind, stages[chunk], number}});
  }

  std::vector<Step> steps;

private:
  const Schedule &schedule;
  std::vector<int> stages;
  std::map<std::pair<Work::Kind, int>, int> taken;
};

void orderGPipe(Order &order, int count) {
  order.repeat(count, {{Forward}});
  order.repeat(count, {{Backward}});
}

void orderOneFOneB(Order &order, int rank, int ranks, int count) {
  order.repeat(ranks - rank - 1, {{Forward}});
  order.repeat(count, {{Forward}, {Backward}});
}

/// A rank takes as many micro-batches as there are ranks through one of its
/// stages, and then turns to the other.
void orderInterleaved(Order &order, int rank, int ranks, int count) {
  int turns = 2 * ((count + ranks - 1) / ranks * ranks);
  int ahead = 2 * (ranks - rank - 1) + ranks;
  for (int turn = 0; turn < turns + ahead; ++turn) {
    order.repeat(1, {{Forward, turn / ranks % 2}});
    if (turn >= ahead)
      order.repeat(1, {{Backward, 1 - (turn - ahead) / ranks % 2}});
  }
}

/// Rank r holds r fewer micro-batches than the first under 1F1B, so its weight
/// gradients can lag by as many at no cost in peak memory.
void orderZeroBubble(Order &order, int rank, int ranks, int count) {
  order.repeat(ranks - rank - 1, {{Forward}});
  order.repeat(rank, {{Forward}, {InputGrad}});
  order.repeat(count, {{Forward}, {InputGrad}, {WeightGrad}});
}

void orderZeroBubbleV(Order &order, int rank, int ranks, int count) {
  constexpr int kDown = 0, kUp = 1;
  count = std::max(count, 2 * ranks - 1);
  int below = ranks - rank;
  // Forwards until the first micro-batch has come back up, and then until its
  // gradient has.
  order.repeat(2 * below - 1, {{Forward, kDown}});
  order.repeat(rank, {{Forward, kUp}, {Forward, kDown}});
  order.repeat(below, {{Forward, kUp}, {InputGrad, kUp}, {WeightGrad, kUp}});
  order.repeat(count - ranks, {{Forward, kDown},
                               {InputGrad, kDown},
                               {WeightGrad, kDown},
                               {Forward, kUp},
                               {InputGrad, kUp},
                               {WeightGrad, kUp}});
  // Gradients that others wait for come first, and the rest fill the gaps.
  order.repeat(rank, {{InputGrad, kDown}, {InputGrad, kUp}});
  order.repeat(below, {{InputGrad, kDown}, {WeightGrad, kDown}});
  order.repeat(rank, {{WeightGrad, kUp}, {WeightGrad, kDown}});
}

/// All ranks start their messages in one order, that of the times at which they
/// would be ready, so no send can wait behind another in a circle. A receive is
/// started before the work that is under way at that time, and so overlaps it.
void addMessages(Schedule &schedule, std::vector<StageCosts> costs) {
  // The order must also follow from what depends on what.
  double longest = 0;
  for (const StageCosts &stage : costs)
    longest =
        std::max({longest, stage.forward, stage.inputGrad, stage.weightGrad});
  for (StageCosts &stage : costs)
    for (double *cost : {&stage.forward, &stage.inputGrad, &stage.weightGrad})
      *cost = longest > 0 ? std::max(*cost, longest * 1e-6) : 1;

  Simulation ideal = simulateWorkAlone(schedule, costs);
  for (const auto &[work, span] : ideal.spans) {
    int from = schedule.rankOfStage[work.stage];
    int to =
        schedule.rankOfStage[schedule.findConsumer(work).value_or(work.stage)];
    if (from != to) {
      schedule.steps[from].push_back({Step::Kind::Send, work});
      schedule.steps[to].push_back({Step::Kind::Receive, work});
    }
  }
  for (std::vector<Step> &steps : schedule.steps)
    std::ranges::sort(steps, {}, [&](const Step &step) {
      return std::tuple(ideal.spans.at(step.work).end,
                        step.kind != Step::Kind::Compute, step.work);
    });
}

} // namespace

int countStages(ScheduleKind kind, int ranks) {
  bool twice =
      kind == ScheduleKind::Interleaved || kind == ScheduleKind::ZeroBubbleV;
  return twice ? 2 * ranks : ranks;
}

std::vector<int> placeStages(ScheduleKind kind, int ranks) {
  bool folds = kind == ScheduleKind::ZeroBubbleV;
  std::vector<int> places(countStages(kind, ranks));
  for (int stage = 0; stage < std::ssize(places); ++stage)
    places[stage] =
        folds && stage >= ranks ? 2 * ranks - 1 - stage : stage % ranks;
  return places;
}

bool splitsBackward(ScheduleKind kind) {
  return kind == ScheduleKind::ZeroBubble || kind == ScheduleKind::ZeroBubbleV;
}

Schedule makeSchedule(ScheduleKind kind, int ranks, int microBatches,
                      const std::vector<StageCosts> &costs, bool trains) {
  Schedule schedule;
  schedule.microBatches = microBatches;
  schedule.rankOfStage = placeStages(kind, ranks);
  if (trains)
    schedule.backward = splitsBackward(kind) ? InputGrad : Backward;

  for (int rank = 0; rank < ranks; ++rank) {
    Order order(schedule, rank);
    switch (kind) {
    case ScheduleKind::GPipe:
      orderGPipe(order, microBatches);
      break;
    case ScheduleKind::OneFOneB:
      orderOneFOneB(order, rank, ranks, microBatches);
      break;
    case ScheduleKind::Interleaved:
      orderInterleaved(order, rank, ranks, microBatches);
      break;
    case ScheduleKind::ZeroBubble:
      orderZeroBubble(order, rank, ranks, microBatches);
      break;
    case ScheduleKind::ZeroBubbleV:
      orderZeroBubbleV(order, rank, ranks, microBatches);
      break;
    }
    schedule.steps.push_back(std::move(order.steps));
  }
  addMessages(schedule, costs);
  return schedule;
}

} // namespace dsx
