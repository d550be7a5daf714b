// Sizes are written in powers of 1024, and read in those or in powers of 1000.

#include "runtime/program/Units.h"

#include "runtime/program/Error.h"

#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <iomanip>

namespace dsx {

std::string formatBytes(double bytes, Rounding rounding) {
  static constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit)
    bytes /= 1024;
  double scale = bytes < 10 ? 1000 : bytes < 100 ? 100 : bytes < 1000 ? 10 : 1;
  if (rounding != Rounding::Nearest)
    bytes = (rounding == Rounding::Up ? std::ceil(bytes * scale)
                                      : std::floor(bytes * scale)) /
            scale;
  return concat(std::setprecision(4), bytes, " ", kUnits[unit]);
}

std::optional<int64_t> parseByteSize(std::string_view text) {
  static constexpr std::array<std::pair<std::string_view, double>, 10> kUnits{
      {{"", 1},
       {"b", 1},
       {"kb", 1e3},
       {"mb", 1e6},
       {"gb", 1e9},
       {"tb", 1e12},
       {"kib", 0x1p10},
       {"mib", 0x1p20},
       {"gib", 0x1p30},
       {"tib", 0x1p40}}};
  std::string digits(text);
  double number = 0;
  auto [end, error] =
      std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (error != std::errc() || !(number >= 0))
    return std::nullopt;
  std::string unit;
  for (char letter : text.substr(end - digits.data()))
    if (letter != ' ')
      unit += static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  for (auto [name, bytes] : kUnits)
    if (name == unit && number * bytes < 0x1p63)
      return static_cast<int64_t>(number * bytes);
  return std::nullopt;
}

} // namespace dsx
