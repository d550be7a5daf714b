// The one place where options are checked, whoever filled them in.

#pragma once

#include "runtime/program/Options.pb.h"

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace dsx {

/// Says what is wrong with `options` and how to mend it, if anything is.
std::optional<std::string> findOptionsError(const proto::Options &options);

/// Reads a size such as "40GiB", "1.5 GB" or "1048576".
std::optional<int64_t> parseByteSize(std::string_view text);

} // namespace dsx
