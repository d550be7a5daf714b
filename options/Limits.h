// The largest pipelines and steps that options may ask for.

#pragma once

namespace dsx {

inline constexpr int kMostPipelineRanks = 1 << 10;
inline constexpr int kMostMicroBatches = 1 << 14;

} // namespace dsx
