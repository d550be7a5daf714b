// The one place where options are checked, whoever filled them in.

#pragma once

#include "runtime/program/Options.pb.h"

#include <optional>
#include <string>

namespace dsx {

/// Says what is wrong with `options` and how to mend it, if anything is.
std::optional<std::string> findOptionsError(const proto::Options &options);

} // namespace dsx
