// The largest pipelines, steps, splits and buckets.

#pragma once

namespace dsx {

inline constexpr int kMostPipelineRanks = 1 << 10;
inline constexpr int kMostMicroBatches = 1 << 14;

/// Along each of sp, tp and ep.
inline constexpr int kMostSplitRanks = 1 << 10;

/// Unless the link is slow or `bucket_mb` is set, a bucket stays under these
/// bytes, and a model of any size has at least this many.
inline constexpr int kBucketBytes = 32 << 20;
inline constexpr int kFewestBuckets = 16;

} // namespace dsx
