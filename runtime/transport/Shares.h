// Which bytes of a tensor each rank owns in a collective.

#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace dsx {

/// Of each row, rank r owns the bytes from bounds[r] to bounds[r + 1]. Laid end
/// to end they are its piece, which may be empty.
struct Shares {
  std::vector<int64_t> bounds;
  int64_t rows = 1;

  int64_t getWidth(size_t owner) const {
    return bounds[owner + 1] - bounds[owner];
  }
  int64_t getBytes(size_t owner) const { return rows * getWidth(owner); }

  /// No piece is longer than an earlier one.
  bool isEven() const { return getWidth(0) == getWidth(bounds.size() - 2); }

  int64_t getLongest() const {
    int64_t longest = 0;
    for (size_t owner = 0; owner + 1 < bounds.size(); ++owner)
      longest = std::max(longest, getBytes(owner));
    return longest;
  }

  /// Bytes that are contiguous in the whole tensor.
  struct Run {
    int64_t inWhole;
    /// Counted from the start of the part that was asked for.
    int64_t inPart;
    int64_t bytes;
  };

  /// Visits a part of the owner's piece: up to `limit` bytes from `start` on.
  template <typename Visit>
  void forEachRun(size_t owner, int64_t start, int64_t limit,
                  Visit visit) const {
    int64_t width = getWidth(owner);
    int64_t end = std::min(start + limit, getBytes(owner));
    for (int64_t at = start, bytes = 0; at < end; at += bytes) {
      bytes = std::min(width - at % width, end - at);
      visit(Run{at / width * bounds.back() + bounds[owner] + at % width,
                at - start, bytes});
    }
  }
};

} // namespace dsx
