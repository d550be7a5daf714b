// The device memory that training with a program takes. The compiler plans by
// it, and the caller checks each batch by it.

#pragma once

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

/// In bytes. What is offloaded counts only while it is in the arena.
struct Demand {
  int64_t total() const { return state + saved + temporaries + passing; }

  /// Weights, gradients, two moments for an optimizer, and what is carried.
  int64_t state = 0;
  /// Frames, of all the micro-batches in flight.
  int64_t saved = 0;
  /// The arena.
  int64_t temporaries = 0;
  /// Inputs, outputs, their gradients, messages, and what libtorch allocates.
  int64_t passing = 0;
  /// Two parts of the state. The rest is gradients and what is carried.
  int64_t weights = 0;
  int64_t moments = 0;
};

/// The state of one bucket on a rank that holds it. Its `temporaries` are what
/// an update has to fetch.
Demand countBucket(const proto::Interface &interface,
                   const proto::Bucket &bucket);

/// One for each rank of a valid program's pipeline, or one for all. A step that
/// `accumulates` has several micro-batches. Measured sizes count as typical.
std::vector<Demand> countDemands(const proto::Program &program,
                                 std::span<const int64_t> symbols,
                                 bool accumulates);

/// See Interface.recomputed_flops_size.
int64_t countRecomputedFlops(const proto::Program &program,
                             std::span<const int64_t> symbols);

} // namespace dsx
