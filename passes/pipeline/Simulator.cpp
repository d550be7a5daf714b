// Each rank has two cursors in its schedule, one for work and one for messages.
// Nothing competes, so the cursors may be advanced in any order.

#include "passes/pipeline/Schedule.h"
#include "runtime/program/Error.h"

#include <algorithm>
#include <cmath>
#include <set>

namespace dsx {
namespace {

double getDuration(const Work &work, const StageCosts &costs) {
  switch (work.kind) {
  case Work::Kind::Forward:
    return costs.forward + (work.microBatch == 0 ? costs.firstForward : 0);
  case Work::Kind::Backward:
    return costs.inputGrad + costs.weightGrad;
  case Work::Kind::InputGrad:
    return costs.inputGrad;
  case Work::Kind::WeightGrad:
    break;
  }
  return costs.weightGrad;
}

/// Checks that each rank has just the steps that its stages call for.
std::optional<std::string> findMissingOrStray(const Schedule &schedule,
                                              bool withMessages) {
  std::vector<std::set<std::pair<Step::Kind, Work>>> due(schedule.steps.size());
  for (int stage = 0; stage < schedule.countStages(); ++stage) {
    int rank = schedule.rankOfStage[stage];
    for (int microBatch = 0; microBatch < schedule.microBatches; ++microBatch) {
      for (const Work &work : schedule.listWork(stage, microBatch)) {
        due.at(rank).emplace(Step::Kind::Compute, work);
        int peer =
            schedule.rankOfStage[schedule.findConsumer(work).value_or(stage)];
        if (withMessages && peer != rank) {
          due[rank].emplace(Step::Kind::Send, work);
          due.at(peer).emplace(Step::Kind::Receive, work);
        }
      }
    }
  }
  for (size_t rank = 0; rank < due.size(); ++rank) {
    for (const Step &step : schedule.steps[rank])
      if ((withMessages || step.kind == Step::Kind::Compute) &&
          !due[rank].erase({step.kind, step.work}))
        return concat("rank ", rank, " has no cause, or none left, to ",
                      describe(step));
    for (const auto &[kind, work] : due[rank])
      return concat("rank ", rank, " must ", describe(Step{kind, work}),
                    ", and never does");
  }
  return std::nullopt;
}

enum class Messages : uint8_t { Ignored, Overlapped, Blocking };

class Simulator {
public:
  Simulator(const Schedule &schedule, const std::vector<StageCosts> &costs,
            Messages messages)
      : schedule(schedule), costs(costs),
        withMessages(messages != Messages::Ignored),
        blocking(messages == Messages::Blocking), ranks(schedule.steps.size()) {
    result.ranks.resize(ranks.size());
  }

  Simulation run() {
    result.error = findMissingOrStray(schedule, withMessages);
    for (bool moved = true; moved && !result.error;) {
      moved = false;
      for (int rank = 0; rank < std::ssize(ranks); ++rank)
        while (!result.error && (startStep(rank) || sendMessage(rank)))
          moved = true;
    }
    if (!result.error)
      result.error = findDeadlock();
    return std::move(result);
  }

private:
  struct Message {
    Step step;
    /// When the work before it was done.
    double ready;
  };

  struct Rank {
    size_t nextStep = 0;
    double workClock = 0;
    /// Those that have been started.
    std::vector<Message> messages;
    size_t nextMessage = 0;
    double messageClock = 0;
    std::map<Work, double> arrivals;
    int64_t inFlight = 0;

    const Message *findHead() const {
      return nextMessage < messages.size() ? &messages[nextMessage] : nullptr;
    }
  };

  /// When the result of `work` is on `rank`, if it is yet.
  std::optional<double> findResult(const Work &work, int rank) const {
    if (withMessages && schedule.rankOfStage[work.stage] != rank) {
      auto found = ranks[rank].arrivals.find(work);
      return found == ranks[rank].arrivals.end() ? std::nullopt
                                                 : std::optional(found->second);
    }
    auto found = result.spans.find(work);
    return found == result.spans.end() ? std::nullopt
                                       : std::optional(found->second.end);
  }

  bool startStep(int number) {
    Rank &rank = ranks[number];
    if (rank.nextStep == schedule.steps[number].size() ||
        (blocking && rank.findHead()))
      return false;
    const Step &step = schedule.steps[number][rank.nextStep];
    if (step.kind == Step::Kind::Compute && !compute(step.work, number))
      return false;
    if (step.kind != Step::Kind::Compute && withMessages) {
      if (step.kind == Step::Kind::Send && !result.spans.contains(step.work))
        result.error = concat("rank ", number, " would ", describe(step),
                              " before it has computed it");
      rank.messages.push_back({step, rank.workClock});
    }
    ++rank.nextStep;
    return true;
  }

  bool compute(const Work &work, int number) {
    Rank &rank = ranks[number];
    double begin = rank.workClock;
    for (const Work &need : schedule.listNeeds(work)) {
      std::optional<double> there = findResult(need, number);
      if (!there)
        return false;
      begin = std::max(begin, *there);
    }
    const StageCosts &own = costs.at(work.stage);
    rank.workClock = begin + getDuration(work, own);
    result.spans[work] = {begin, rank.workClock};
    result.duration = std::max(result.duration, rank.workClock);

    RankUsage &usage = result.ranks[number];
    usage.active = {usage.busy > 0 ? usage.active.begin : begin,
                    rank.workClock};
    usage.busy += getDuration(work, own);
    if (work.kind == Work::Kind::Forward)
      ++rank.inFlight;
    usage.mostInFlight = std::max(usage.mostInFlight, rank.inFlight);
    if (work == schedule.listWork(work.stage, work.microBatch).back())
      --rank.inFlight;
    return true;
  }

  int findPeer(const Step &step) const {
    int stage = step.work.stage;
    bool sends = step.kind == Step::Kind::Send;
    return schedule
        .rankOfStage[sends ? schedule.findConsumer(step.work).value_or(stage)
                           : stage];
  }

  /// Moves the rank's next message, if that is a send whose receiver is ready.
  bool sendMessage(int number) {
    Rank &sender = ranks[number];
    const Message *sent = sender.findHead();
    if (!sent || sent->step.kind != Step::Kind::Send)
      return false;
    int peer = findPeer(sent->step);
    Rank &receiver = ranks[peer];
    const Message *received = receiver.findHead();
    if (!received || received->step.kind != Step::Kind::Receive ||
        findPeer(received->step) != number)
      return false;
    const Work &work = sent->step.work;
    if (received->step.work != work)
      result.error = concat("rank ", number, " would ", describe(sent->step),
                            " where rank ", peer, " expects ",
                            describe(received->step.work));
    double end = std::max({sent->ready, received->ready, sender.messageClock,
                           receiver.messageClock}) +
                 costs.at(work.stage).send;
    sender.messageClock = receiver.messageClock = receiver.arrivals[work] = end;
    ++sender.nextMessage;
    ++receiver.nextMessage;
    return true;
  }

  std::optional<std::string> findDeadlock() const {
    std::string waits;
    for (size_t number = 0; number < ranks.size(); ++number) {
      const Rank &rank = ranks[number];
      if (const Message *head = rank.findHead())
        waits +=
            concat("\n  rank ", number, " waits to ", describe(head->step));
      else if (rank.nextStep < schedule.steps[number].size())
        waits += concat("\n  rank ", number, " waits to ",
                        describe(schedule.steps[number][rank.nextStep]));
    }
    return waits.empty() ? std::nullopt
                         : std::optional("the schedule deadlocks:" + waits);
  }

  const Schedule &schedule;
  const std::vector<StageCosts> &costs;
  bool withMessages;
  bool blocking;
  std::vector<Rank> ranks;
  Simulation result;
};

} // namespace

Simulation simulate(const Schedule &schedule,
                    const std::vector<StageCosts> &costs) {
  return Simulator(schedule, costs, Messages::Overlapped).run();
}

Simulation simulateWorkAlone(const Schedule &schedule,
                             const std::vector<StageCosts> &costs) {
  return Simulator(schedule, costs, Messages::Ignored).run();
}

std::optional<std::string> findFault(const Schedule &schedule) {
  std::vector<StageCosts> costs(schedule.countStages());
  return Simulator(schedule, costs, Messages::Blocking).run().error;
}

std::vector<std::string> drawTimeline(const Schedule &schedule,
                                      const Simulation &simulation, int width) {
  std::vector<std::string> rows(schedule.steps.size(), std::string(width, '.'));
  auto toColumn = [&](double time) {
    return static_cast<size_t>(
        time > 0 ? std::lround(time / simulation.duration * width) : 0);
  };
  for (const auto &[work, span] : simulation.spans) {
    bool second = work.stage >= std::ssize(rows);
    std::string label =
        concat((second ? "fbbw" : "FBBW")[static_cast<int>(work.kind)],
               work.microBatch);
    size_t begin = toColumn(span.begin), length = toColumn(span.end) - begin;
    // A number that is cut short would read as another.
    label.resize(label.size() > length ? 1 : label.size());
    label.resize(length, '-');
    rows[schedule.rankOfStage[work.stage]].replace(begin, length, label);
  }
  return rows;
}

} // namespace dsx
