// The pipeline schedules that options can name.

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace dsx {

enum class ScheduleKind : uint8_t {
  /// All forwards, then all backwards.
  GPipe,
  /// A backward after each forward, as soon as the pipeline is full.
  OneFOneB,
  /// The same with two stages a rank, which halves the idle time.
  Interleaved,
  /// ZB-H1: 1F1B whose weight gradients wait to fill the gaps at the end.
  ZeroBubble,
  /// ZB-V: stages run down the ranks and back up, and there are no gaps.
  ZeroBubbleV,
};

/// In the order of ScheduleKind.
inline constexpr std::array kScheduleNames{"gpipe", "1f1b", "interleaved", "zb",
                                           "zbv"};

inline std::optional<ScheduleKind> parseScheduleKind(std::string_view name) {
  for (size_t index = 0; index < kScheduleNames.size(); ++index)
    if (name == kScheduleNames[index])
      return static_cast<ScheduleKind>(index);
  return std::nullopt;
}

} // namespace dsx
