// The largest pipelines, steps and splits that options may ask for.

#pragma once

namespace dsx {

inline constexpr int kMostPipelineRanks = 1 << 10;
inline constexpr int kMostMicroBatches = 1 << 14;

/// Along each of sp, tp and ep.
inline constexpr int kMostSplitRanks = 1 << 10;

} // namespace dsx
