// Checks a program's indices, operand counts and use of collectives.

#include "runtime/program/Validation.h"

#include "runtime/program/Error.h"
#include "runtime/program/Sizes.h"

#include <algorithm>
#include <limits>
#include <set>

namespace dsx {
namespace {

using proto::Instruction;
constexpr int kAny = std::numeric_limits<int>::max();

void checkIndex(int64_t index, int64_t count, const char *what) {
  if (index < 0 || index >= count)
    fail(what, " ", index, " is out of range: there are ", count);
}

template <typename Indices>
void checkIndices(const Indices &indices, int64_t count, const char *what) {
  for (int index : indices)
    checkIndex(index, count, what);
}

void checkCount(int count, int least, int most, const char *what) {
  if (count < least || count > most)
    fail("it has ", count, " ", what, " but needs ", least,
         least == most ? "" : concat(" to ", most));
}

void checkOperands(const Instruction &instruction, int leastInputs,
                   int mostInputs, int leastOutputs, int mostOutputs) {
  checkCount(instruction.inputs_size(), leastInputs, mostInputs, "inputs");
  checkCount(instruction.outputs_size(), leastOutputs, mostOutputs, "outputs");
}

void checkType(proto::ElementType type) { getElementBytes(type); }

/// Runs `check` on each item, and says which one a fault is in.
template <typename Items, typename Check>
void checkEach(const Items &items, const char *what, Check check) {
  for (int index = 0; index < items.size(); ++index) {
    try {
      check(items[index], index);
    } catch (const Error &error) {
      fail(what, " ", index, ": ", error.what());
    }
  }
}

int getCondition(const Instruction &instruction) {
  return instruction.has_when() ? instruction.when() : -1;
}

/// Whether no call runs both instructions.
bool excludeEachOther(const proto::Function &function, const Instruction &first,
                      const Instruction &second) {
  if (!first.has_when() || !second.has_when())
    return false;
  return std::set{function.conditions(first.when()).kind(),
                  function.conditions(second.when()).kind()} ==
         std::set{proto::Condition::REDUCING, proto::Condition::DEFERRING};
}

class FunctionChecker {
public:
  FunctionChecker(const proto::Program &program,
                  const proto::Function &function)
      : program(program), function(function) {}

  void run() {
    checkEach(function.bindings(), "binding",
              [&](auto &binding, int) { check(binding); });
    checkEach(function.conditions(), "condition",
              [&](auto &condition, int) { check(condition); });
    checkEach(function.buffers(), "buffer",
              [&](auto &buffer, int) { check(buffer); });
    checkEach(function.views(), "view", [&](auto &view, int) { check(view); });
    checkEach(function.instructions(), "instruction",
              [&](auto &instruction, int index) { check(instruction, index); });
    for (int message : function.sends())
      if (std::ranges::none_of(function.bindings(), [&](auto &binding) {
            return binding.role() == proto::Binding::MESSAGE &&
                   binding.index() == message;
          }))
        fail("it sends message ", message, ", which it does not bind");
    if (!inFlight.empty())
      fail("instruction ", *inFlight.begin(),
           ": the collective is never awaited");
    // Empty tensors that lie side by side have equal views, and share nothing.
    for (const Hazard &hazard : findHazards(function))
      if (hazard.view == hazard.collectiveView && !isEmpty(hazard.view))
        reportRace(function, hazard);
    checkEach(function.instructions(), "instruction",
              [&](auto &instruction, int) { checkFilled(instruction); });
  }

private:
  void checkSize(int index) { checkIndex(index, program.sizes_size(), "size"); }
  void checkBucket(int index) {
    checkIndex(index, program.interface().buckets_size(), "bucket");
  }

  bool isEmpty(int view) const {
    return std::ranges::any_of(function.views(view).sizes(), [&](int index) {
      const proto::Size &size = program.sizes(index);
      return size.kind() == proto::Size::CONSTANT && size.lhs() == 0;
    });
  }

  void check(const proto::Binding &binding) {
    checkIndex(binding.role(), proto::Binding::Role_ARRAYSIZE, "role");
    checkType(binding.type());
    checkIndices(binding.sizes(), program.sizes_size(), "size");
    checkIndex(binding.index(), kAny, "index");
    if (binding.role() == proto::Binding::WEIGHTS ||
        binding.role() == proto::Binding::WEIGHT_COPY ||
        binding.role() == proto::Binding::NARROWED ||
        binding.role() == proto::Binding::GRADIENTS ||
        binding.role() == proto::Binding::DEFERRED)
      checkBucket(binding.index());
  }

  void check(const proto::Condition &condition) {
    checkIndex(condition.kind(), proto::Condition::Kind_ARRAYSIZE, "kind");
    if (condition.kind() != proto::Condition::REDUCING &&
        condition.kind() != proto::Condition::DEFERRING)
      checkBucket(condition.bucket());
  }

  void check(const proto::Buffer &buffer) {
    if (buffer.has_binding())
      checkIndex(buffer.binding(), function.bindings_size(), "binding");
    else if (buffer.has_bytes())
      checkSize(buffer.bytes());
    else if (!buffer.has_literal())
      fail("it has no storage");
  }

  void check(const proto::View &view) {
    checkIndex(view.buffer(), function.buffers_size(), "buffer");
    checkType(view.type());
    checkSize(view.offset());
    checkIndices(view.sizes(), program.sizes_size(), "size");
    checkIndices(view.strides(), program.sizes_size(), "size");
    checkCount(view.strides_size(), view.sizes_size(), view.sizes_size(),
               "strides");
  }

  void check(const Instruction &instruction, int index) {
    checkIndices(instruction.arithmetic().factors(), program.sizes_size(),
                 "size");
    checkIndices(instruction.arithmetic().sides(), program.sizes_size(),
                 "size");
    checkIndices(instruction.inputs(), function.views_size(), "view");
    checkIndices(instruction.outputs(), function.views_size(), "view");
    if (instruction.has_when())
      checkIndex(instruction.when(), function.conditions_size(), "condition");
    if (instruction.has_measures()) {
      checkIndex(instruction.measures(), program.measured(), "measured size");
      checkCount(instruction.inputs_size(), 1, kAny, "inputs");
    }
    for (int view : instruction.outputs())
      checkWritable(view);
    checkAction(instruction, index);
  }

  void checkWritable(int view) {
    const auto &buffer = function.buffers(function.views(view).buffer());
    if (buffer.has_literal())
      fail("it writes to a literal");
    if (buffer.has_binding() && !function.bindings(buffer.binding()).written())
      fail("it writes to binding ", buffer.binding(),
           ", which is not marked as written");
  }

  /// Room in the arena holds another buffer's bytes until it is written.
  void checkFilled(const Instruction &instruction) {
    for (int input : instruction.inputs()) {
      const proto::View &view = function.views(input);
      if (function.buffers(view.buffer()).has_bytes() &&
          !filled.contains(view.buffer()) && !isEmpty(input))
        fail("it reads buffer ", view.buffer(), ", which nothing has written");
    }
    for (int output : instruction.outputs())
      filled.insert(function.views(output).buffer());
  }

  void checkAddWhen(const auto &action) {
    if (action.has_add_when())
      checkIndex(action.add_when(), function.conditions_size(), "condition");
  }

  void checkAction(const Instruction &instruction, int index) {
    switch (instruction.action_case()) {
    case Instruction::kLaunch:
      return checkLaunch(instruction.launch());
    case Instruction::kCopy:
      checkAddWhen(instruction.copy());
      return checkOperands(instruction, 0, 1, 1, 1);
    case Instruction::kMatmul:
      checkAddWhen(instruction.matmul());
      return checkOperands(instruction,
                           instruction.matmul().has_scales() ? 3 : 2,
                           instruction.matmul().has_add_when() ? 2 : 3, 1, 1);
    case Instruction::kEmbedding:
    case Instruction::kEmbeddingGrad:
      return checkOperands(instruction, 2, 2, 1, 1);
    case Instruction::kAttention:
      return checkAttention(instruction);
    case Instruction::kScan:
      return checkScan(instruction);
    case Instruction::kExperts:
      return checkExperts(instruction);
    case Instruction::kDispatch:
      return checkDispatch(instruction);
    case Instruction::kCollective:
      inFlight.insert(index);
      return checkCollective(instruction);
    case Instruction::kMove:
      inFlight.insert(index);
      return checkOperands(instruction, 1, 1, 1, 1);
    case Instruction::kWait:
      return checkWait(instruction);
    case Instruction::kCallBack: {
      if (instruction.call_back().kind() != proto::CallBack::BUCKET)
        return;
      int outputs = instruction.inputs().empty() ? 1 : 0;
      return checkOperands(instruction, 0, 1, outputs, outputs);
    }
    case Instruction::ACTION_NOT_SET:
      fail("it has no action");
    }
  }

  void checkLaunch(const proto::Launch &launch) {
    if (program.chip().empty() && program.host_code().empty())
      fail("it launches ", launch.symbol(), " but there is no host code");
    if (!program.chip().empty() && program.ptx().empty())
      fail("it launches ", launch.symbol(), " but there is no PTX");
    checkIndices(launch.scalars(), program.sizes_size(), "size");
    checkSize(launch.work());
    checkSize(launch.item_size());
  }

  void checkScan(const Instruction &instruction) const {
    if (instruction.scan().chunk() < 1)
      fail("a chunk of a scan needs tokens");
    bool backward = instruction.scan().backward();
    // Only a beta that is there has a gradient.
    int outputs = backward ? instruction.inputs_size() - 2 : 3;
    checkOperands(instruction, backward ? 7 : 5, backward ? 8 : 6, outputs,
                  outputs);
    for (int index = 0; index < 4; ++index)
      checkCount(function.views(instruction.inputs(index + (backward ? 2 : 0)))
                     .sizes_size(),
                 4, 4, "dimensions");
  }

  static void checkExperts(const Instruction &instruction) {
    proto::Experts::Kind kind = instruction.experts().kind();
    checkIndex(kind, proto::Experts::Kind_ARRAYSIZE, "kind");
    // In the order of the kinds.
    constexpr int kInputs[] = {1, 2, 3, 3, 1};
    int outputs = kind == proto::Experts::ROUTE ? 2 : 1;
    checkOperands(instruction, kInputs[kind], kInputs[kind], outputs, outputs);
  }

  void checkAttention(const Instruction &instruction) {
    const auto &origin = instruction.attention().origin();
    checkIndices(origin, program.sizes_size(), "size");
    if (!origin.empty())
      checkCount(origin.size(), 8, 8, "sizes of its origin");
    double dropout = instruction.attention().dropout();
    if (!(dropout >= 0 && dropout <= 1))
      fail("dropout ", dropout, " is not a probability");
    const proto::Attention &action = instruction.attention();
    int masking = instruction.inputs_size() - (action.backward() ? 6 : 3);
    if (action.window_left() < 0 || action.window_right() < 0 ||
        !(action.softcap() >= 0))
      fail("attention's window or soft cap is negative");
    if (action.has_structure() ? masking == 1 : masking == 2)
      fail(
          "attention has a structure and a mask, or segments and no structure");
    if (!action.backward())
      return checkOperands(instruction, 3, 5, 2, 2);
    // Only a mask that is there has a gradient.
    checkOperands(instruction, 6, 8, 3, masking == 1 ? 4 : 3);
  }

  void checkDispatch(const Instruction &instruction) {
    const proto::Dispatch &dispatch = instruction.dispatch();
    for (const proto::Argument &argument : dispatch.arguments())
      checkArgument(argument, instruction.inputs_size());
    checkIndices(dispatch.writes(), instruction.inputs_size(), "input");
    checkIndices(dispatch.picks(), kAny, "pick");
    checkCount(dispatch.picks_size(), instruction.outputs_size(),
               instruction.outputs_size(), "picks");
  }

  void checkArgument(const proto::Argument &argument, int inputs) {
    if (argument.has_input())
      checkIndex(argument.input(), inputs, "input");
    if (argument.has_symbolic_size())
      checkSize(argument.symbolic_size());
    if (argument.has_dtype())
      checkType(argument.dtype());
    for (const proto::Argument &item : argument.list().items())
      checkArgument(item, inputs);
  }

  void checkCollective(const Instruction &instruction) {
    const proto::Collective &collective = instruction.collective();
    checkIndex(collective.kind(), proto::Collective::Kind_ARRAYSIZE, "kind");
    checkIndex(collective.axis(), program.interface().mesh_size(), "mesh axis");
    bool gathers = collective.kind() == proto::Collective::ALL_GATHER;
    bool counted = collective.kind() == proto::Collective::ALL_TO_ALL &&
                   instruction.inputs_size() == 3;
    int outputs = collective.has_store() && !program.chip().empty() ? 2 : 1;
    checkOperands(instruction, gathers ? 0 : 1, counted ? 3 : 1, outputs,
                  outputs);
    if (!instruction.inputs().empty() &&
        function.views(instruction.inputs(0)).type() !=
            function.views(instruction.outputs(0)).type())
      fail("its input and output have different element types");
    bool scatters = collective.kind() == proto::Collective::REDUCE_SCATTER;
    checkAddWhen(collective.store());
    if (collective.has_store() && !scatters)
      fail("it cannot scale or add to its output");
    if (!collective.by_rows())
      return;
    int whole = scatters ? instruction.inputs(0) : instruction.outputs(0);
    if (!(scatters || (gathers && instruction.inputs().empty())) ||
        function.views(whole).sizes_size() != 3)
      fail("it cannot go by rows");
  }

  void checkWait(const Instruction &instruction) {
    int start = instruction.wait().instruction();
    if (inFlight.erase(start) == 0)
      fail("it waits for instruction ", start,
           ", which is not a collective in flight");
    if (getCondition(instruction) != getCondition(function.instructions(start)))
      fail("it waits under another condition than instruction ", start,
           " starts");
  }

  const proto::Program &program;
  const proto::Function &function;
  std::set<int> inFlight;
  std::set<int> filled;
};

void checkBucket(const proto::Bucket &bucket, const proto::Interface &owner) {
  checkType(bucket.type());
  checkType(bucket.copy_type());
  checkType(bucket.narrowed_type());
  if (bucket.elements() < 0)
    fail("it has ", bucket.elements(), " elements");
  for (const proto::Bucket::Member &member : bucket.members())
    if (member.start() < 0 || member.start() > bucket.elements())
      fail(member.name(), " starts at ", member.start(), " of ",
           bucket.elements(), " elements");
  if (!bucket.has_axis())
    return;
  checkIndex(bucket.axis(), owner.mesh_size(), "mesh axis");
  int ranks = owner.mesh(bucket.axis()).ranks();
  if (bucket.elements() % ranks != 0)
    fail(bucket.elements(), " elements do not split over ", ranks, " ranks");
}

void checkProgram(const proto::Program &program) {
  const proto::Interface &interface = program.interface();
  checkEach(interface.mesh(), "mesh axis", [](auto &axis, int) {
    if (axis.ranks() < 1)
      fail("it has ", axis.ranks(), " ranks");
  });
  checkEach(interface.buckets(), "bucket",
            [&](auto &bucket, int) { checkBucket(bucket, interface); });
  checkEach(interface.schedules(), "schedule", [&](auto &schedule, int) {
    for (const proto::Schedule::Step &step : schedule.steps()) {
      checkIndex(step.kind(), proto::Schedule::Step::Kind_ARRAYSIZE, "kind");
      checkIndex(step.peer(), interface.schedules_size(), "peer");
      checkIndex(step.micro_batch(), kAny, "micro-batch");
    }
  });
  checkIndex(program.symbols(), kAny, "the symbol count");
  checkIndex(program.measured(), program.sizes_size() + 1,
             "the measured count");
  checkEach(program.sizes(), "size", [&](auto &size, int index) {
    checkIndex(size.kind(), proto::Size::Kind_ARRAYSIZE, "kind");
    if (size.kind() == proto::Size::SYMBOL) {
      checkIndex(size.lhs(), program.symbols(), "symbol");
    } else if (size.kind() == proto::Size::PLACE) {
      checkIndex(size.lhs(), interface.mesh_size(), "mesh axis");
    } else if (size.kind() == proto::Size::MEASURED) {
      checkIndex(size.lhs(), program.measured(), "measured size");
      checkIndex(size.rhs(), program.sizes_size(), "size");
    } else if (size.kind() != proto::Size::CONSTANT) {
      checkIndex(size.lhs(), index, "earlier size");
      checkIndex(size.rhs(), index, "earlier size");
    }
  });
  std::set<std::string> names;
  for (const proto::Function &function : program.functions()) {
    if (!names.insert(function.name()).second)
      fail("two functions are named ", function.name());
    try {
      FunctionChecker(program, function).run();
    } catch (const Error &error) {
      fail(function.name(), ": ", error.what());
    }
  }
}

} // namespace

void validateProgram(const proto::Program &program) {
  try {
    checkProgram(program);
  } catch (const Error &error) {
    fail("the program is invalid: ", error.what());
  }
}

std::vector<Hazard> findHazards(const proto::Function &function) {
  std::vector<Hazard> hazards;
  std::set<int> inFlight;
  for (int index = 0; index < function.instructions_size(); ++index) {
    const Instruction &current = function.instructions(index);
    if (current.has_wait()) {
      inFlight.erase(current.wait().instruction());
      continue;
    }
    for (int start : inFlight) {
      const Instruction &collective = function.instructions(start);
      if (excludeEachOther(function, current, collective))
        continue;
      auto pair = [&](const auto &views, const auto &collectiveViews) {
        for (int view : views)
          for (int other : collectiveViews)
            if (function.views(view).buffer() == function.views(other).buffer())
              hazards.push_back({index, view, start, other});
      };
      pair(current.outputs(), collective.inputs());
      pair(current.outputs(), collective.outputs());
      pair(current.inputs(), collective.outputs());
    }
    if (current.has_collective() || current.has_move())
      inFlight.insert(index);
  }
  return hazards;
}

void reportRace(const proto::Function &function, const Hazard &hazard) {
  const Instruction &holder = function.instructions(hazard.collective);
  fail("instruction ", hazard.instruction, " uses buffer ",
       function.views(hazard.view).buffer(), " while ",
       holder.has_move() ? "a move"
                         : "the collective " + holder.collective().label(),
       " (instruction ", hazard.collective, ") has it in flight");
}

} // namespace dsx
