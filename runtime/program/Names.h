// What instructions and modules are called in reports and traces.

#pragma once

#include "runtime/program/Program.pb.h"

#include <string>

namespace dsx {

/// Such as "all_gather".
std::string nameCollective(proto::Collective::Kind kind);

/// One word, such as "matmul", "all_gather" or a kernel's symbol.
std::string nameAction(const proto::Instruction &instruction);

/// The same, and for a collective or its wait also what travels.
std::string describeAction(const proto::Function &function,
                           const proto::Instruction &instruction);

/// The path of a module, or "(model)" for the empty one.
std::string nameModule(const std::string &path);

} // namespace dsx
