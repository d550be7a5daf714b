// The one place where options are checked, whoever filled them in.

#pragma once

#include "runtime/program/Options.pb.h"

#include <algorithm>
#include <optional>
#include <string>

namespace dsx {

// The largest pipelines, steps, splits and buckets.

inline constexpr int kMostPipelineRanks = 1 << 10;
inline constexpr int kMostMicroBatches = 1 << 14;

/// Along each of sp, tp and ep.
inline constexpr int kMostSplitRanks = 1 << 10;

/// The bytes that a bucket stays under, unless the link is slow or `bucket_mb`
/// is set. A ring pays a hop's latency for each slice, so slices must stay long
/// enough to be worth one. No more than a large model's layer is held at once.
constexpr int64_t findMostBucketBytes(int64_t slices) {
  return std::clamp<int64_t>(slices, 32, 2048) << 20;
}
/// A model of any size has at least this many.
inline constexpr int kFewestBuckets = 16;

/// Says what is wrong with `options` and how to mend it, if anything is.
std::optional<std::string> findOptionsError(const proto::Options &options);

} // namespace dsx
