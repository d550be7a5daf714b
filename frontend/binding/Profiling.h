// Shows a program's instructions in the traces of torch.profiler.

#pragma once

#include "runtime/executor/Executable.h"

namespace dsx {

/// Runs a function. While a profiler is on, that is a range "dsx::forward" and
/// so on, with a range "module: action" inside it for each instruction.
Outcome runProfiled(Executable &executable, const std::string &name,
                    Call &call);

} // namespace dsx
