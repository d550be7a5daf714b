// Counts the steps that use each tensor, so that it is released after the last.

#include "runtime/executor/ScheduleExecutor.h"

#include "runtime/program/Error.h"
#include "runtime/program/MemoryUsage.h"

#include <algorithm>
#include <deque>
#include <map>

namespace dsx {
namespace {

using proto::Binding;
using Step = proto::Schedule::Step;

struct Work {
  /// A micro-batch, and a binding's role and index.
  using Tensor = std::tuple<int, Binding::Role, int>;

  std::vector<Tensor> listTensors() const {
    std::vector<Tensor> tensors;
    for (const Binding &binding : function->bindings())
      if (step->kind() == Step::CALL
              ? binding.role() == Binding::ACTIVATIONS ||
                    binding.role() == Binding::MESSAGE
              : binding.role() == Binding::MESSAGE &&
                    std::ranges::count(function->sends(), binding.index()) > 0)
        tensors.emplace_back(step->micro_batch(), binding.role(),
                             binding.index());
    return tensors;
  }

  Transport::Ticket start(Mesh &mesh, const ScheduleHooks &hooks) const {
    std::vector<Message> messages;
    for (auto bytes : hooks.bindMessages(step->micro_batch(), *function))
      messages.push_back({step->kind() == Step::SEND ? Message::Kind::Send
                                                     : Message::Kind::Receive,
                          step->peer(), bytes.data(), std::ssize(bytes)});
    return mesh.startMessages(kPipelineAxis, std::move(messages),
                              concat("the message from ", step->function(),
                                     " on micro-batch ", step->micro_batch()));
  }

  const Step *step;
  const proto::Function *function;
};

std::vector<Work> listWork(const proto::Schedule &schedule, SchedulePart part,
                           std::span<const proto::Program *const> programs) {
  std::vector<Work> all;
  for (const Step &step : schedule.steps()) {
    if (part == (step.function().starts_with("forward")
                     ? SchedulePart::Backwards
                     : SchedulePart::Forwards))
      continue;
    if (static_cast<size_t>(step.micro_batch()) >= programs.size())
      fail("the schedule has a micro-batch ", step.micro_batch(),
           ", and the step only ", programs.size());
    const auto &functions = programs[step.micro_batch()]->functions();
    auto found =
        std::ranges::find(functions, step.function(), &proto::Function::name);
    if (found != functions.end() &&
        (step.kind() == Step::CALL || !found->sends().empty()))
      all.push_back({&step, &*found});
  }
  return all;
}

} // namespace

void runSchedule(const proto::Schedule &schedule, SchedulePart part,
                 std::span<const proto::Program *const> programs, Mesh &mesh,
                 const ScheduleHooks &hooks) {
  std::vector<Work> all = listWork(schedule, part, programs);
  std::map<Work::Tensor, int> uses;
  for (const Work &work : all)
    for (const Work::Tensor &tensor : work.listTensors())
      ++uses[tensor];
  auto finish = [&](const Work &work) {
    for (const Work::Tensor &tensor : work.listTensors())
      if (--uses[tensor] == 0)
        std::apply(hooks.release, tensor);
  };
  std::deque<std::pair<Transport::Ticket, Work>> sends;
  auto finishSends = [&](size_t left) {
    for (; sends.size() > left; sends.pop_front()) {
      mesh.wait(kPipelineAxis, sends.front().first);
      finish(sends.front().second);
    }
  };
  std::map<std::pair<const proto::Function *, int>, Transport::Ticket> receives;
  for (const Work &work : all) {
    std::pair message{work.function, work.step->micro_batch()};
    if (work.step->kind() == Step::SEND) {
      sends.emplace_back(work.start(mesh, hooks), work);
      finishSends(kSendsInFlight);
      continue;
    }
    if (work.step->kind() == Step::CALL)
      hooks.call(work.step->micro_batch(), *work.function);
    else if (work.step->kind() == Step::RECEIVE)
      receives[message] = work.start(mesh, hooks);
    else if (auto received = receives.extract(message))
      mesh.wait(kPipelineAxis, received.mapped());
    else
      fail("the schedule waits for ", work.step->function(),
           " before it receives from it");
    finish(work);
  }
  finishSends(0);
}

} // namespace dsx
