// Runs a schedule of two stages, whose functions only note that they were
// called.

#include "test/runtime/Devices.h"

#include "runtime/executor/ScheduleExecutor.h"
#include "runtime/program/MemoryUsage.h"

#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>

using namespace dsx;

namespace {

struct TwoStages {
  using Step = proto::Schedule::Step;
  static constexpr int kMicroBatches = 6;

  explicit TwoStages(int rank) {
    EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(R"(
      functions { name: "forward0" sends: 7 bindings { role: MESSAGE index: 7 } }
      functions { name: "forward1" bindings { role: MESSAGE index: 7 }
                  bindings { role: ACTIVATIONS index: 2 } }
      functions { name: "backward1" bindings { role: ACTIVATIONS index: 2 } })",
                                                              &program));
    for (int batch = 0; batch < kMicroBatches; ++batch)
      if (rank == 0) {
        add(Step::CALL, "forward0", batch);
        add(Step::SEND, "forward0", batch, 1);
        add(Step::CALL, "backward0", batch);
      } else {
        add(Step::RECEIVE, "forward0", batch);
        add(Step::WAIT, "forward0", batch);
        add(Step::CALL, "forward1", batch);
        add(Step::CALL, "backward1", batch);
      }
  }

  void add(Step::Kind kind, const char *function, int batch, int peer = 0) {
    Step &step = *schedule.add_steps();
    step.set_kind(kind);
    step.set_function(function);
    step.set_micro_batch(batch);
    step.set_peer(peer);
  }

  void run(Mesh &mesh, SchedulePart part, size_t count = kMicroBatches) {
    std::vector<const proto::Program *> programs(count, &program);
    ScheduleHooks hooks{
        [&](int batch, const proto::Function &function) {
          if (function.name() == "forward0")
            messages[batch] = 100 + batch;
          log.push_back(concat(function.name(), " ", messages[batch]));
          mostHeld = std::max(mostHeld, messages.size());
        },
        [&](int batch, const proto::Function &) {
          return std::vector<ScheduleHooks::Bytes>{
              std::as_writable_bytes(std::span(&messages[batch], 1))};
        },
        [&](int batch, proto::Binding::Role role, int index) {
          log.push_back(concat("release ", index));
          if (role == proto::Binding::MESSAGE)
            messages.erase(batch);
        }};
    runSchedule(schedule, part, programs, mesh, hooks);
  }

  proto::Program program;
  proto::Schedule schedule;
  std::map<int, int> messages;
  size_t mostHeld = 0;
  std::vector<std::string> log;
};

} // namespace

TEST(ScheduleExecutor, MovesMessagesAndReleasesTensorsAfterTheirLastUse) {
  onMeshes("shm", 2, [](Mesh &mesh, int rank) {
    TwoStages stages(rank);
    stages.run(mesh, SchedulePart::All);
    if (rank == 0) {
      EXPECT_EQ(stages.mostHeld, kSendsInFlight + 1);
      EXPECT_THAT(stages.messages, testing::IsEmpty());
      return;
    }
    EXPECT_THAT(std::span(stages.log).last(4),
                testing::ElementsAre("forward1 105", "release 7", "backward1 0",
                                     "release 2"));
  });
}

TEST(ScheduleExecutor, RunsOnePartAndRefusesTooFewMicroBatches) {
  onMeshes("shm", 2, [](Mesh &mesh, int rank) {
    TwoStages stages(rank);
    stages.run(mesh, SchedulePart::Backwards);
    EXPECT_EQ(std::ranges::count(stages.log, "backward1 0"),
              rank * TwoStages::kMicroBatches);
    EXPECT_EQ(stages.log.size(), 2 * rank * TwoStages::kMicroBatches);
    EXPECT_THROW(stages.run(mesh, SchedulePart::All, 2), Error);
  });
}
