// The one place where options are checked, whoever filled them in.

#pragma once

#include "runtime/program/Options.pb.h"

#include <optional>
#include <string>

namespace dsx {

// The largest pipelines, steps, splits and buckets.

inline constexpr int kMostPipelineRanks = 1 << 10;
inline constexpr int kMostMicroBatches = 1 << 14;

/// Along each of sp, tp and ep.
inline constexpr int kMostSplitRanks = 1 << 10;

/// Unless the link is slow or `bucket_mb` is set, a bucket stays under these
/// bytes, and a model of any size has at least this many.
inline constexpr int kBucketBytes = 32 << 20;
inline constexpr int kFewestBuckets = 16;

/// Says what is wrong with `options` and how to mend it, if anything is.
std::optional<std::string> findOptionsError(const proto::Options &options);

} // namespace dsx
