// Makes instructions work on copies of what lies off the device.

#pragma once

#include "codegen/Placement.h"

namespace dsx {

/// The views that instructions name by index, each with whether its one
/// instruction writes it.
using Operands = std::vector<std::pair<Strided, bool>>;

/// Gives each offloaded storage room in the arena while it is in use, and adds
/// the moves that fill that room ahead of time and write it back behind.
void stageOffloaded(proto::Function &function, Operands &operands,
                    std::deque<Storage> &storages);

} // namespace dsx
