// Most names are those of the Protobuf fields, in small letters.

#include "runtime/program/Names.h"

#include "runtime/program/Error.h"

#include <algorithm>

namespace dsx {

static std::string toLower(std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char letter) {
    return static_cast<char>(std::tolower(letter));
  });
  return name;
}

std::string nameCollective(proto::Collective::Kind kind) {
  return toLower(proto::Collective::Kind_Name(kind));
}

std::string nameAction(const proto::Instruction &instruction) {
  if (instruction.has_launch())
    return instruction.launch().symbol();
  if (instruction.has_dispatch())
    return instruction.dispatch().op();
  if (instruction.has_collective())
    return nameCollective(instruction.collective().kind());
  if (instruction.has_experts())
    return toLower(proto::Experts::Kind_Name(instruction.experts().kind()));
  if (instruction.scan().backward())
    return "scan_grad";
  if (instruction.has_wait())
    return concat("wait #", instruction.wait().instruction());
  if (instruction.has_copy() && instruction.inputs().empty())
    return instruction.copy().has_add_when() ? "clear_unless_accumulating"
                                             : "clear";
  if (instruction.matmul().has_add_when())
    return "accumulate_matmul";
  if (instruction.has_copy() && instruction.copy().has_add_when())
    return "accumulate";
  return proto::Instruction::descriptor()
      ->FindFieldByNumber(instruction.action_case())
      ->name();
}

std::string describeAction(const proto::Function &function,
                           const proto::Instruction &instruction) {
  if (instruction.has_wait())
    return "wait for " +
           describeAction(function, function.instructions(
                                        instruction.wait().instruction()));
  if (instruction.has_collective())
    return nameAction(instruction) + " of " + instruction.collective().label();
  return nameAction(instruction);
}

std::string nameModule(const std::string &path) {
  return path.empty() ? "(model)" : path;
}

} // namespace dsx
