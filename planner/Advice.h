// Says what would fit, for a job that does not.

#pragma once

#include "planner/Profiles.h"

namespace dsx {

/// Changes of which each should be enough, as phrases such as "128 ranks".
/// They rest on sketches.
std::vector<std::string> advise(const Job &job, Profiles &profiles);

} // namespace dsx
