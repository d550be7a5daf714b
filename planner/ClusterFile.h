// Reads clusters from the YAML files that users edit.

#pragma once

#include "planner/Cluster.h"

namespace dsx {

/// `spec` is a preset in the folder `presets` or a file, after an optional
/// count of ranks: "64xh100", "ours.yaml". Throws dsx::Error.
Cluster readCluster(const std::string &spec, const std::string &presets);

} // namespace dsx
