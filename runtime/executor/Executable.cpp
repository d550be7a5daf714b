// Walks a function's instructions, handing computation to the back end and
// collectives to the mesh.

#include "runtime/executor/Executable.h"

#include "runtime/executor/Exchange.h"
#include "runtime/executor/HostCounts.h"
#include "runtime/executor/Measurements.h"
#include "runtime/program/Checksum.h"
#include "runtime/program/Error.h"
#include "runtime/program/Validation.h"

#include <algorithm>
#include <utility>

namespace dsx {

/// Batches of real data come in many shapes, and a plan is cheap to make again.
constexpr size_t kPlansPerFunction = 64;

[[noreturn]] static void failAt(const proto::Instruction &instruction,
                                const std::exception &error) {
  const std::string &source = instruction.source();
  fail(source, source.empty() ? "" : ": ", error.what());
}

/// Nothing if no collective that ranks compare is active.
static std::optional<uint64_t> hashCollectives(
    const proto::Function &function, const Plan &plan,
    const std::function<bool(const proto::Instruction &)> &isActive) {
  std::optional<uint64_t> hash;
  for (auto [index, transfer] : plan.transfers) {
    const proto::Instruction &instruction = function.instructions(index);
    proto::Collective::Check check = instruction.collective().check();
    if (check == proto::Collective::LABEL)
      transfer.elements = 0;
    if (isActive(instruction) && check != proto::Collective::NOTHING)
      hash = hashTransfer(transfer, instruction.collective().axis(),
                          hash.value_or(kEmptyChecksum));
  }
  // Ranks that set different gradients would step different parameters.
  if (hash)
    for (const std::string &name : function.gradients())
      *hash += checksum(name);
  return hash;
}

/// One call of one function.
class Executable::Run {
public:
  Run(Executable &owner, Loaded &loaded,
      const std::shared_ptr<const Plan> &plan, const Call &call)
      : measurements(owner.program, *loaded.function, *plan, call, owner.rank,
                     *owner.backend),
        owner(owner), backend(*owner.backend), loaded(loaded),
        function(*loaded.function), sharedPlan(plan), plan(*plan), call(call),
        counts(function, *plan, call.conditions, backend,
               [this](int view) { return locate(view); }) {}

  Measurements measurements;

  void checkCall(const proto::Interface &interface) const {
    if (std::ssize(call.bindings) != function.bindings_size() ||
        std::ssize(call.conditions) != function.conditions_size())
      fail(function.name(), " takes ", function.bindings_size(),
           " bindings and ", function.conditions_size(), " conditions but got ",
           call.bindings.size(), " and ", call.conditions.size());
    for (int index = 0; index < function.bindings_size(); ++index)
      if (const auto &tensor = call.bindings[index])
        checkBinding(index, *tensor);
    for (const auto &[index, transfer] : plan.transfers) {
      int axis = function.instructions(index).collective().axis();
      int ranks = call.mesh ? call.mesh->getAxis(axis).getRanks() : 0;
      if (ranks != interface.mesh(axis).ranks())
        fail("the program needs ", interface.mesh(axis).ranks(),
             " ranks along ", interface.mesh(axis).name(), " but has ", ranks);
    }
  }

  void execute(std::byte *memory) {
    arena = memory;
    std::optional<uint64_t> hash =
        hashCollectives(function, plan, std::bind_front(&Run::isActive, this));
    if (hash && function.has_pipeline_rank())
      call.mesh->agreeWithPeers(function.name(), *hash);
    else if (hash)
      call.mesh->agree(function.name(), *hash);
    std::shared_ptr<GraphSegments> graphSegments = findGraphSegments();
    for (int index = 0; index < function.instructions_size(); ++index) {
      const proto::Instruction &instruction = function.instructions(index);
      try {
        if (graphSegments && graphSegments->contains(index))
          index = replay(graphSegments->at(index));
        else if (isActive(instruction))
          execute(instruction, index);
        measurements.finish(index);
      } catch (const std::exception &error) {
        // Peers must not wait for this rank, nor collectives keep the arena.
        if (hash || sharesBatch())
          call.mesh->abort(concat("rank ", getWorldRank(), " raised in ",
                                  function.name(), ": ", error.what()));
        abandonMoves();
        failAt(instruction, error);
      }
    }
  }

private:
  std::shared_ptr<GraphSegments> findGraphSegments() const {
    if (!owner.recorder || call.observe)
      return nullptr;
    std::vector<const std::byte *> addresses{arena};
    for (int index = 0; index < function.bindings_size(); ++index)
      if (const auto &tensor = call.bindings[index];
          Replays::lasts(function.bindings(index)))
        addresses.push_back(tensor ? tensor->data : nullptr);
    return loaded.replays->find(
        function, {sharedPlan, call.conditions, std::move(addresses)});
  }

  /// The graph segment as this call would run it. The result outlives the call.
  Replayable freeze(const GraphSegment &graphSegment) {
    struct Frozen {
      int index;
      std::vector<Operand> inputs, outputs;
    };
    std::vector<Frozen> all;
    for (int index : graphSegment.instructions) {
      locate(function.instructions(index).inputs(), inputs);
      locate(function.instructions(index).outputs(), outputs);
      all.push_back({index, inputs, outputs});
    }
    return [all = std::move(all), &loaded = loaded, plan = sharedPlan,
            conditions = call.conditions] {
      for (const Frozen &each : all)
        loaded.actions[each.index]({loaded.function->instructions(each.index),
                                    each.inputs, each.outputs, plan->sizes,
                                    conditions, /*seed=*/0});
    };
  }

  /// Returns its last instruction.
  int replay(GraphSegment &graphSegment) {
    if (!graphSegment.replay)
      graphSegment.replay = owner.recorder(freeze(graphSegment));
    graphSegment.replay();
    owner.replayed += std::ssize(graphSegment.instructions);
    return graphSegment.instructions.back();
  }

  /// They must be over before another call gets the arena.
  void abandonMoves() {
    for (auto &[index, finish] : std::exchange(moves, {})) {
      try {
        finish();
      } catch (const std::exception &) {
        // The first error is the one to report.
        continue;
      }
    }
  }

  bool sharesBatch() const {
    return std::ranges::any_of(plan.transfers, [&](const auto &entry) {
      return function.instructions(entry.first).collective().check() ==
             proto::Collective::NOTHING;
    });
  }

  int getWorldRank() const {
    return call.mesh->getAxis(Mesh::kWorld).getRank();
  }

  bool isActive(const proto::Instruction &instruction) const {
    return !instruction.has_when() || call.conditions[instruction.when()];
  }

  std::string describeBinding(int index) const {
    const proto::Binding &binding = function.bindings(index);
    return concat(proto::Binding::Role_Name(binding.role()), " ",
                  binding.index(), " of ", function.name());
  }

  void checkBinding(int index, const BoundTensor &tensor) const {
    const proto::Binding &binding = function.bindings(index);
    int64_t elements = plan.bindings[index].elements;
    // Activation buffers are pooled, so one may be larger than this shape
    // needs.
    bool fits = binding.role() == proto::Binding::ACTIVATIONS
                    ? tensor.elements >= elements
                    : tensor.elements == elements;
    if (tensor.type != binding.type() || !fits)
      fail(describeBinding(index), " must be ", elements, " elements of ",
           proto::ElementType_Name(binding.type()), " but is ", tensor.elements,
           " of ", proto::ElementType_Name(tensor.type));
  }

  std::byte *getBase(int index) {
    if (std::optional<std::byte *> memory = measurements.findMemory(index))
      return *memory;
    const proto::Buffer &buffer = function.buffers(index);
    if (buffer.has_bytes())
      return arena + plan.offsets[index];
    if (buffer.has_literal())
      return loaded.literals.at(index);
    const auto &tensor = call.bindings[buffer.binding()];
    if (!tensor)
      fail(describeBinding(buffer.binding()), " is needed but absent");
    return tensor->data;
  }

  Operand locate(int index) {
    const PlannedView &view = plan.measuredViews[index]
                                  ? measurements.planView(index)
                                  : plan.views[index];
    return {getBase(view.buffer) + view.begin, &view};
  }

  void locate(const google::protobuf::RepeatedField<int> &views,
              std::vector<Operand> &operands) {
    operands.clear();
    for (int index : views)
      operands.push_back(locate(index));
  }

  /// A piece may be uneven, and only the transport knows which is this rank's.
  static void checkRoom(const Transport &among, const Transfer &transfer,
                        const PlannedView &output) {
    int64_t bytes = among.divide(transfer).getBytes(among.getRank());
    int64_t room = output.end - output.begin;
    if (bytes != room)
      fail("the ", transfer.label, " gives ", bytes, " bytes to a tensor of ",
           room);
  }

  Transfer findTransfer(const proto::Instruction &instruction,
                        int index) const {
    if (!plan.measuredViews[instruction.outputs(0)])
      return plan.transfers.at(index);
    return planTransfer(owner.program, instruction.collective(),
                        inputs.empty() ? nullptr : inputs[0].view,
                        *outputs[0].view);
  }

  Transport::Ticket start(const proto::Instruction &instruction, int index) {
    const proto::Collective &collective = instruction.collective();
    Transfer transfer = findTransfer(instruction, index);
    int axis = collective.axis();
    const proto::Copy &store = collective.store();
    transfer.scale = store.has_scale() ? store.scale() : 1;
    transfer.adds = store.has_add_when() && call.conditions[store.add_when()];
    if (!isExchange(transfer.kind)) {
      transfer.input = inputs.empty() ? nullptr : inputs[0].data;
      bool isSpare = outputs.size() > 1 && std::exchange(transfer.adds, false);
      const Operand &output = outputs[isSpare ? 1 : 0];
      transfer.output = output.data;
      if (transfer.kind == proto::Collective::REDUCE_SCATTER)
        checkRoom(call.mesh->getAxis(axis), transfer, *output.view);
      return call.mesh->start(axis, std::move(transfer));
    }
    const Transport &among = call.mesh->getAxis(axis);
    auto readInput = [&](int input) {
      return counts.read(instruction.inputs(input), index);
    };
    return call.mesh->startMessages(
        axis,
        prepareExchange(transfer.kind, inputs, outputs[0], among.getRank(),
                        among.getRanks(), backend, readInput),
        std::move(transfer.label));
  }

  void execute(const proto::Instruction &instruction, int index) {
    std::shared_ptr<void> range =
        call.observe ? call.observe(instruction) : nullptr;
    locate(instruction.inputs(), inputs);
    if (instruction.has_measures())
      measurements.measure(instruction.measures(),
                           counts.read(instruction.inputs(0), index));
    locate(instruction.outputs(), outputs);
    if (instruction.has_collective()) {
      tickets[index] = start(instruction, index);
    } else if (instruction.has_move()) {
      moves[index] =
          backend.startMove(outputs[0].data, inputs[0].data,
                            inputs[0].view->end - inputs[0].view->begin);
    } else if (instruction.has_wait()) {
      int start = instruction.wait().instruction();
      if (auto move = moves.extract(start))
        move.mapped()();
      else
        call.mesh->wait(function.instructions(start).collective().axis(),
                        tickets.at(start));
    } else if (instruction.has_call_back()) {
      if (!call.callBack)
        fail("the program calls back, and the caller gave no function");
      call.callBack(instruction.call_back(), inputs, outputs);
    } else {
      loaded.actions[index]({instruction, inputs, outputs,
                             measurements.getSizes(), call.conditions,
                             call.seed});
    }
  }

  Executable &owner;
  Backend &backend;
  Loaded &loaded;
  const proto::Function &function;
  const std::shared_ptr<const Plan> &sharedPlan;
  const Plan &plan;
  const Call &call;
  HostCounts counts;
  std::byte *arena = nullptr;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  std::map<int, Transport::Ticket> tickets;
  std::map<int, std::function<void()>> moves;
};

Executable::Executable(proto::Program message,
                       const BackendFactory &makeBackend)
    : program(std::move(message)) {
  validateProgram(program);
  backend = makeBackend(program);
  for (const proto::Function &function : program.functions())
    functions.emplace(function.name(), load(function));
}

Executable::Loaded Executable::load(const proto::Function &function) {
  Loaded loaded{&function, {}, {}, {}};
  for (const proto::Instruction &instruction : function.instructions()) {
    bool communicates = instruction.has_collective() ||
                        instruction.has_move() || instruction.has_wait() ||
                        instruction.has_call_back();
    try {
      loaded.actions.push_back(communicates ? nullptr
                                            : backend->prepare(instruction));
    } catch (const std::exception &error) {
      failAt(instruction, error);
    }
  }
  for (int index = 0; index < function.buffers_size(); ++index)
    if (function.buffers(index).has_literal())
      loaded.literals[index] = backend->keep(function.buffers(index).literal());
  return loaded;
}

const proto::Function &Executable::getFunction(const std::string &name) const {
  auto found = functions.find(name);
  if (found == functions.end())
    fail("the program has no function named ", name);
  return *found->second.function;
}

std::shared_ptr<const Plan>
Executable::getPlan(const std::string &name,
                    const std::vector<int64_t> &symbols) {
  const proto::Function &function = getFunction(name);
  std::scoped_lock lock(plansMutex);
  auto &plans = functions.at(name).plans;
  auto found = std::ranges::find_if(
      plans, [&](const auto &entry) { return entry.first == symbols; });
  if (found != plans.end())
    plans.splice(plans.begin(), plans, found);
  else
    plans.emplace_front(symbols, std::make_shared<Plan>(makePlan(
                                     program, function, symbols, rank)));
  if (plans.size() > kPlansPerFunction)
    plans.pop_back();
  return plans.front().second;
}

void Executable::setRank(int index) {
  if (index < 0)
    fail("there is no rank ", index);
  std::scoped_lock lock(plansMutex);
  rank = index;
  for (auto &[name, loaded] : functions)
    loaded.plans.clear();
}

uint64_t Executable::getSignature(const std::vector<int64_t> &symbols,
                                  bool finishes) {
  uint64_t signature = 0;
  for (const proto::Function &function : program.functions()) {
    auto mayRun = [&](const proto::Instruction &instruction) {
      return finishes || !instruction.has_when() ||
             function.conditions(instruction.when()).kind() !=
                 proto::Condition::FINISHING;
    };
    if (auto hash = hashCollectives(function,
                                    *getPlan(function.name(), symbols), mayRun))
      signature += checksum(function.name(), *hash);
  }
  return signature;
}

Outcome Executable::run(const std::string &name, const Call &call) {
  std::shared_ptr<const Plan> plan = getPlan(name, call.symbols);
  Run run(*this, functions.at(name), plan, call);
  run.checkCall(program.interface());
  backend->enter(plan->arenaBytes,
                 [&](std::byte *arena) { run.execute(arena); });
  return std::move(run.measurements.outcome);
}

} // namespace dsx
