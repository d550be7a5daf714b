// How much of a scan the runtime works on at once, which the memory account has
// to know too.

#pragma once

#include "runtime/program/Sizes.h"

#include <algorithm>

namespace dsx {

/// All but the passing of the state from chunk to chunk is done for a span of
/// chunks together. A span fits a core's cache, or fills a GPU.
struct ScanSpan {
  struct Sides {
    /// Of all rows of the batch together.
    int64_t heads;
    int64_t tokens, keys, values, decays, chunk;
  };

  ScanSpan(const Sides &sides, bool isOnHost) {
    int64_t widest = std::max(
        {sides.keys, sides.values, multiplySizes(sides.chunk, sides.decays)});
    int64_t each = multiplySizes(
        sides.heads, std::max(multiplySizes(sides.chunk, widest),
                              multiplySizes(sides.keys, sides.values)));
    int64_t room = isOnHost ? 1 << 16 : 1 << 24;
    int64_t all = (sides.tokens + sides.chunk - 1) / sides.chunk;
    chunks =
        std::max<int64_t>(std::min(room / std::max<int64_t>(each, 1), all), 1);
    elements = chunks * each;
  }

  int64_t chunks;
  /// Of the largest temporary.
  int64_t elements;
};

} // namespace dsx
