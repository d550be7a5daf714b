// What each of a model's modules takes of a rank that holds it.

#pragma once

#include "runtime/program/OpCost.h"

#include <string>

namespace dsx {

/// A module's own share, without that of the modules inside it.
struct ModuleUsage {
  std::string path;
  /// Of the pieces that this rank computes with, as if gathered.
  int64_t parameters = 0;
  /// Of one micro-batch, forward and backward.
  double flops = 0;
  /// As in MemoryUsage, and `saved` for one micro-batch.
  int64_t state = 0;
  int64_t saved = 0;
};

/// In the order that the modules first run.
std::vector<ModuleUsage> countModuleUsage(const SizedProgram &sized);

/// The lines of a table. A long one adds up the modules whose paths differ only
/// in numbers, as "layers.*.mlp".
std::vector<std::string> tabulateModuleUsage(const SizedProgram &sized);

} // namespace dsx
