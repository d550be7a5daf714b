// The device memory that training with a program takes. The compiler plans by
// it, and the caller checks each batch by it.

#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace dsx {

namespace proto {
class Bucket;
class Interface;
class Program;
} // namespace proto

/// Attention that no flash kernel takes has the scores of this many queries at
/// once.
constexpr int64_t kQueriesInBlock = 256;

/// A rank of a pipeline has at most this many sends under way. A first stage
/// that only evaluates would otherwise hold those of all its micro-batches.
constexpr int kSendsInFlight = 2;

/// The rounds in which a rank iterates on whole matrices of so many elements.
/// Each bounds the memory in flight, and hides the next one's messages.
inline int64_t countIterationRounds(int64_t elements) {
  constexpr int64_t kFewest = 8, kMostElements = 1 << 24;
  return std::max(kFewest, (elements + kMostElements - 1) / kMostElements);
}

/// Of that Newton-Schulz iteration on one matrix.
inline double countIterationFlops(int64_t rows, int64_t columns,
                                  int64_t steps) {
  auto narrow = static_cast<double>(std::min(rows, columns));
  auto wide = static_cast<double>(std::max(rows, columns));
  return static_cast<double>(steps) * narrow * narrow * (4 * wide + 2 * narrow);
}

/// In bytes. What is offloaded counts only while it is in the arena.
struct MemoryUsage {
  int64_t total() const { return state + saved + temporaries + passing; }

  /// Weights, gradients, an optimizer's moments, and what is carried.
  int64_t state = 0;
  /// Activation buffers, of all the micro-batches in flight.
  int64_t saved = 0;
  /// The arena.
  int64_t temporaries = 0;
  /// Inputs, outputs, their gradients, messages, and what libtorch allocates.
  int64_t passing = 0;
  /// Two parts of the state. The rest is gradients and what is carried.
  int64_t weights = 0;
  int64_t moments = 0;
};

/// The optimizer's state for all of a bucket that is trained, in bytes.
int64_t countMoments(const proto::Bucket &bucket);

/// The state of one bucket on a rank that holds it. Its `temporaries` are what
/// an update has to fetch.
MemoryUsage countBucket(const proto::Interface &interface,
                        const proto::Bucket &bucket);

/// One for each rank of a valid program's pipeline, or one for all. A step that
/// `accumulates` has several micro-batches. Measured sizes count as typical.
std::vector<MemoryUsage> countMemoryUsage(const proto::Program &program,
                                          std::span<const int64_t> symbols,
                                          bool accumulates);

/// Those of the matmuls and attention that backwards recompute.
double countRecomputedFlops(const proto::Program &program,
                            std::span<const int64_t> symbols);

/// Of the matmuls and attention in the forwards of all stages, on one rank
/// each.
double countForwardFlops(const proto::Program &program,
                         std::span<const int64_t> symbols);

} // namespace dsx
