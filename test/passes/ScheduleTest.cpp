// Pipeline schedules have their published idle times and memory, and never
// deadlock; schedules that would are refused.

#include "passes/pipeline/Schedule.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <random>

using namespace dsx;
using enum ScheduleKind;
using testing::HasSubstr;

namespace {

constexpr std::array kKinds{GPipe, OneFOneB, Interleaved, ZeroBubble,
                            ZeroBubbleV};

struct Case {
  Case(ScheduleKind kind, int ranks, int count, StageCosts each = {})
      : costs(countStages(kind, ranks), each),
        schedule(makeSchedule(kind, ranks, count, costs)) {}

  Simulation run() const { return simulate(schedule, costs); }
  std::string findError() const { return run().error.value_or(""); }

  std::vector<StageCosts> costs;
  Schedule schedule;
};

/// For each count of ranks, and each multiple of it from twice on.
void forFullPipelines(const std::function<void(int ranks, int count)> &body) {
  for (int ranks = 1; ranks <= 8; ++ranks)
    for (int count = 2 * ranks; count <= 5 * ranks; count += ranks) {
      SCOPED_TRACE(testing::Message()
                   << ranks << " ranks, " << count << " micro-batches");
      body(ranks, count);
    }
}

/// Idle over busy time, of all ranks together.
double findBubble(const Simulation &simulation) {
  double busy = 0, idle = 0;
  for (const RankUsage &rank : simulation.ranks) {
    busy += rank.busy;
    idle += simulation.duration - rank.busy;
  }
  return idle / busy;
}

int64_t findPeak(const Simulation &simulation) {
  return std::ranges::max(simulation.ranks, {}, &RankUsage::mostInFlight)
      .mostInFlight;
}

} // namespace

TEST(Schedule, TheBubbleIsThePublishedOne) {
  forFullPipelines([](int ranks, int count) {
    double bubble = (ranks - 1.0) / count;
    // ZB-H1 idles for F + B - W where the others do for F + B + W.
    for (auto [kind, expected] : {std::pair{GPipe, bubble},
                                  {OneFOneB, bubble},
                                  {Interleaved, bubble / 2},
                                  {ZeroBubble, bubble / 3}}) {
      EXPECT_NEAR(findBubble(Case(kind, ranks, count).run()), expected, 1e-9)
          << static_cast<int>(kind);
    }
  });
}

TEST(Schedule, ZeroBubbleVHasNoGaps) {
  forFullPipelines([](int ranks, int count) {
    for (const RankUsage &rank : Case(ZeroBubbleV, ranks, count).run().ranks) {
      EXPECT_EQ(rank.busy, 6 * count);
      EXPECT_EQ(rank.active.end - rank.active.begin, rank.busy);
    }
  });
}

TEST(Schedule, OnlyGPipeHoldsMoreAsMicroBatchesGrow) {
  forFullPipelines([](int ranks, int count) {
    EXPECT_EQ(findPeak(Case(GPipe, ranks, count).run()), count);
    EXPECT_EQ(findPeak(Case(ZeroBubble, ranks, count).run()), ranks);
    // The stages of these two are half as large.
    EXPECT_EQ(findPeak(Case(ZeroBubbleV, ranks, count).run()), 2 * ranks);
    EXPECT_EQ(findPeak(Case(Interleaved, ranks, count).run()), 3 * ranks - 1);
    Simulation steady = Case(OneFOneB, ranks, count).run();
    for (int rank = 0; rank < ranks; ++rank)
      EXPECT_EQ(steady.ranks[rank].mostInFlight, ranks - rank);
  });
}

TEST(Schedule, NeverDeadlocksWhateverItWasToldOfCosts) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): the cases must repeat.
  std::mt19937 random(0);
  auto drawCosts = [&](int stages) {
    std::vector<StageCosts> costs(stages);
    for (StageCosts &stage : costs)
      for (double *cost :
           {&stage.forward, &stage.inputGrad, &stage.weightGrad, &stage.send})
        *cost = static_cast<double>(random() % 4);
    return costs;
  };
  for (ScheduleKind kind : kKinds)
    for (int ranks = 1; ranks <= 9; ++ranks)
      for (int count = 1; count <= 3 * ranks + 1; ++count)
        for (bool trains : {false, true}) {
          int stages = countStages(kind, ranks);
          Schedule schedule =
              makeSchedule(kind, ranks, count, drawCosts(stages), trains);
          ASSERT_EQ(simulate(schedule, drawCosts(stages)).error, std::nullopt)
              << static_cast<int>(kind) << ", " << ranks << ", " << count;
          ASSERT_EQ(findFault(schedule), std::nullopt);
        }
}

TEST(Schedule, SendsTakeTime) {
  // One micro-batch goes through three stages and back, over four messages.
  EXPECT_EQ(Case(OneFOneB, 3, 1, {.send = 0.5}).run().duration, 9 + 2);
}

TEST(Simulator, RefusesAScheduleWithTwoSendsSwapped) {
  auto isSend = [](const Step &step) { return step.kind == Step::Kind::Send; };
  for (ScheduleKind kind : kKinds) {
    Case swapped(kind, 3, 6);
    std::vector<Step> &steps = swapped.schedule.steps[1];
    for (auto first = steps.begin(); first != steps.end(); ++first)
      for (auto second = steps.begin(); second != first; ++second)
        if (isSend(*first) && isSend(*second)) {
          std::iter_swap(first, second);
          EXPECT_THAT(swapped.findError(),
                      HasSubstr("before it has computed it"));
          std::iter_swap(first, second);
        }
  }
}

TEST(Simulator, RefusesMessagesThatWouldBeMixedUp) {
  Case late(GPipe, 2, 2);
  std::vector<Step> &steps = late.schedule.steps[0];
  // The first send goes after the second.
  std::rotate(steps.begin() + 1, steps.begin() + 2, steps.begin() + 4);
  EXPECT_EQ(
      late.findError(),
      "rank 0 would send the forward of stage 0 on micro-batch 1 where rank 1 "
      "expects the forward of stage 0 on micro-batch 0");
}

TEST(Simulator, SendsBlock) {
  // Each rank sends before it receives, which buffered sends would survive.
  Case crossing(OneFOneB, 2, 2);
  std::vector<Step> &steps = crossing.schedule.steps[1];
  auto find = [&](Step step) { return std::ranges::find(steps, step); };
  auto receive = find({Step::Kind::Receive, {Work::Kind::Forward, 0, 1}});
  std::rotate(receive, receive + 1,
              find({Step::Kind::Send, {Work::Kind::Backward, 1, 0}}) + 1);
  EXPECT_EQ(crossing.findError(),
            "the schedule deadlocks:\n"
            "  rank 0 waits to send the forward of stage 0 on micro-batch 1\n"
            "  rank 1 waits to send the backward of stage 1 on micro-batch 0");
}

TEST(Simulator, FindsFaultWithAReceiveThatHoldsUpItsOwnCause) {
  Case early(GPipe, 2, 1);
  std::vector<Step> &steps = early.schedule.steps[0];
  std::rotate(steps.begin(), steps.begin() + 2, steps.begin() + 3);
  EXPECT_THAT(findFault(early.schedule).value_or(""),
              HasSubstr("rank 0 waits to receive the backward of stage 1"));
}

TEST(Simulator, RefusesStepsThatAreMissingOrRepeated) {
  Case edited(ZeroBubble, 2, 2);
  std::vector<Step> &steps = edited.schedule.steps[1];
  Step last = steps.back();
  steps.pop_back();
  EXPECT_THAT(
      edited.findError(),
      HasSubstr(
          "must compute the weight gradient of stage 1 on micro-batch 1"));
  steps.insert(steps.end(), 2, last);
  EXPECT_THAT(edited.findError(), HasSubstr("rank 1 has no cause"));
}

TEST(Simulator, DrawsATimeline) {
  Case small(OneFOneB, 2, 3);
  EXPECT_THAT(drawTimeline(small.schedule, small.run(), 24),
              testing::ElementsAre("F0F1....B0--F2B1--..B2--",
                                   "..F0B0--F1B1--F2B2--...."));
}

TEST(Schedule, HasAName) {
  EXPECT_EQ(parseScheduleKind("1f1b"), OneFOneB);
  EXPECT_EQ(parseScheduleKind("zbv"), ZeroBubbleV);
  EXPECT_EQ(parseScheduleKind("zbh2"), std::nullopt);
}
