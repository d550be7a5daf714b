// Numbers of bytes as people write and read them.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace dsx {

enum class Rounding : uint8_t { Nearest, Up, Down };

/// Such as "1.5 GiB", in four digits.
std::string formatBytes(double bytes, Rounding rounding = Rounding::Nearest);

/// Reads a size such as "40GiB", "1.5 GB" or "1048576".
std::optional<int64_t> parseByteSize(std::string_view text);

} // namespace dsx
