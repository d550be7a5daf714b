// Puts each op of the backward in the stage of its forward.

#pragma once

#include "passes/pipeline/StepGraph.h"

namespace dsx {

/// Needs the forward's stages and all holders. No op of the backward then needs
/// a gradient from an earlier stage, and each dsx.gradient is with a holder.
void placeBackward(const StepGraph &graph, const CostModel &costs,
                   Staging &staging);

} // namespace dsx
