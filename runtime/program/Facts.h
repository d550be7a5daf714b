// Which of a function's instructions run in a call that is only estimated.

#pragma once

#include "runtime/program/Program.pb.h"

#include <set>

namespace dsx {

/// Which of a function's conditions hold; see Program.proto.
struct Facts {
  auto operator<=>(const Facts &) const = default;

  bool stale = false;
  bool reducing = true;
  bool hasDeferred = false;
  bool hasGradients = false;
  /// The first stage's last backward reduces, or has done so.
  bool finishes = false;
};

class AssumedCall {
public:
  AssumedCall(const proto::Program &program, const proto::Function &function,
              Facts facts)
      : function(function), facts(facts) {
    if (!facts.finishes)
      return;
    for (const proto::Function &each : program.functions())
      for (const proto::Condition &condition : each.conditions())
        if (condition.kind() == proto::Condition::FINISHING)
          finished.insert(condition.bucket());
  }

  bool runs(const proto::Instruction &instruction) const {
    const proto::Copy &copy = instruction.copy();
    return (!instruction.has_when() || holds(instruction.when())) &&
           (!copy.only_adds() || holds(copy.add_when()));
  }

  bool holds(int index) const {
    const proto::Condition &condition = function.conditions(index);
    switch (condition.kind()) {
    case proto::Condition::REDUCING:
      return facts.reducing;
    case proto::Condition::DEFERRING:
      return !facts.reducing;
    case proto::Condition::HAS_DEFERRED:
      return facts.hasDeferred && !finished.contains(condition.bucket());
    case proto::Condition::FINISHING:
      return facts.finishes;
    case proto::Condition::HAS_GRADIENTS:
      return facts.hasGradients;
    case proto::Condition::UNCAST:
      return false;
    default:
      return facts.stale;
    }
  }

private:
  const proto::Function &function;
  Facts facts;
  /// The buckets that the last backward has reduced.
  std::set<int> finished;
};

} // namespace dsx
