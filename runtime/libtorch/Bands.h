// Attention's structure as a list of bands: blocks of the scores that hold all
// that is not masked, each with a window as flash attention has one.

#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace dsx {

/// How far before and after its own position a query sees.
struct Window {
  static constexpr int64_t kUnbounded = int64_t{1} << 60;

  friend bool operator==(const Window &, const Window &) = default;

  int64_t left = kUnbounded;
  int64_t right = kUnbounded;
};

struct Range {
  int64_t size() const { return end - begin; }

  int64_t begin = 0;
  int64_t end = 0;
};

/// Some queries of one row, and the keys that any of them sees. Its ranges are
/// those of the mask's orders.
struct Band {
  /// The keys that a query sees, counted from the band's first of each.
  Range findKeys(int64_t query) const {
    int64_t diagonal = query + keys.size() - queries.size();
    return {std::max<int64_t>(diagonal - window.left, 0),
            std::min(diagonal + window.right + 1, keys.size())};
  }

  int64_t row = 0;
  Range queries, keys;
  /// Around the diagonal that ends at the last query and the last key. A side
  /// that hides nothing is unbounded.
  Window window;
};

struct BandedMask {
  std::span<const int64_t> listQueries(Range range) const {
    return std::span(queryOrder).subspan(range.begin, range.size());
  }
  std::span<const int64_t> listKeys(Range range) const {
    return std::span(keyOrder).subspan(range.begin, range.size());
  }

  /// If it is 1, that row stands for all of a batch.
  int64_t rows = 0;
  /// Row after row, the indices of its tokens by segment and position.
  std::vector<int64_t> queryOrder, keyOrder;
  /// Each query is in one of these two. A blind one has the keys of its
  /// sequence.
  std::vector<Band> bands, blind;
};

/// The segments that dsx.attention describes, as `[rows, length, columns]`.
struct Segments {
  const int64_t *data;
  int64_t rows, length, columns;
};

BandedMask findBands(const Segments &queries, const Segments &keys,
                     Window window);

/// For tokens whose positions are their indices, all in one segment.
BandedMask findBands(int64_t queries, int64_t keys, Window window);

} // namespace dsx
