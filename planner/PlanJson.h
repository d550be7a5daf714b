// Plans as JSON, which `dsx plan` and `dsx.explain` present.

#pragma once

#include "planner/Planner.h"

#include "llvm/Support/raw_ostream.h"

namespace dsx {

/// docs/planning.md lists the keys. Those under "details" describe the first
/// layout for the page, and may change with any version.
void printPlans(const Plans &plans, llvm::raw_ostream &out);

/// Its name, target and counts of ranks.
void printCluster(const Cluster &cluster, llvm::raw_ostream &out);

} // namespace dsx
