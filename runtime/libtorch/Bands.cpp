// With tokens sorted by segment and position, each query sees one range of the
// keys. A band grows for as long as both ends of that range keep to a line.

#include "runtime/libtorch/Bands.h"

#include <numeric>
#include <ranges>

namespace dsx {
namespace {

/// One row's tokens, in their order.
class Tokens {
public:
  Tokens(const Segments &all, int64_t row, std::vector<int64_t> &orders)
      : first(std::ssize(orders)), length(all.length), columns(all.columns),
        data(all.data + (all.rows == 1 ? 0 : row) * length * columns),
        orders(orders) {
    orders.resize(first + length);
    auto own = std::span(orders).subspan(first);
    std::iota(own.begin(), own.end(), 0);
    std::ranges::sort(own, [&](int64_t lhs, int64_t rhs) {
      const int64_t *one = data + lhs * columns, *other = data + rhs * columns;
      std::strong_ordering order = compare(one, other, columns);
      return order == 0 ? std::pair(*one, lhs) < std::pair(*other, rhs)
                        : order < 0;
    });
  }

  /// Of the columns before `end`, without the position.
  static std::strong_ordering compare(const int64_t *lhs, const int64_t *rhs,
                                      int64_t end) {
    return std::lexicographical_compare_three_way(lhs + 1, lhs + end, rhs + 1,
                                                  rhs + end);
  }

  const int64_t *operator[](int64_t place) const {
    return data + orders[place] * columns;
  }

  /// The first place at which `isBefore` no longer holds.
  template <typename Predicate>
  int64_t findEnd(Predicate isBefore) const {
    auto places = std::views::iota(first, first + length);
    return first +
           (std::ranges::partition_point(
                places,
                [&](int64_t place) { return isBefore((*this)[place]); }) -
            places.begin());
  }

  /// Those that agree with `query` in the columns before `end`, within
  /// `window`.
  Range findSeen(const int64_t *query, int64_t end, Window window) const {
    auto find = [&](int64_t bound, int64_t sign) {
      return findEnd([&](const int64_t *key) {
        if (std::strong_ordering order = compare(key, query, end); order != 0)
          return order < 0;
        if (bound == Window::kUnbounded)
          return sign > 0;
        auto ahead = static_cast<__int128_t>(key[0]) - query[0];
        return sign > 0 ? ahead <= bound : ahead < -bound;
      });
    };
    return {find(window.left, -1), find(window.right, 1)};
  }

  int64_t first, length, columns;

private:
  const int64_t *data;
  const std::vector<int64_t> &orders;
};

/// How many of the queries that see these keys can start one band.
int64_t countInBand(std::span<const Range> seen) {
  bool leftSlides = false, rightRests = false;
  size_t count = 1;
  for (; count < seen.size(); ++count) {
    Range last = seen[count - 1], next = seen[count];
    int64_t left = next.begin - last.begin, right = next.end - last.end;
    if (next.size() == 0 || next.begin >= last.end ||
        (left != 1 && (left != 0 || leftSlides)) ||
        (right != 0 && (right != 1 || rightRests)))
      break;
    leftSlides = left == 1;
    rightRests = right == 0;
  }
  return static_cast<int64_t>(count);
}

Band makeBand(int64_t row, int64_t first, std::span<const Range> seen) {
  Range front = seen.front(), back = seen.back();
  auto count = std::ssize(seen);
  Band band{row, {first, first + count}, {front.begin, back.end}, {}};
  if (back.begin > front.begin)
    band.window.left = back.size() - 1;
  if (back.end > front.end)
    band.window.right = count - 1 - (back.end - front.end);
  return band;
}

void addRow(const Tokens &queries, const Tokens &keys, Window window,
            BandedMask &mask) {
  std::vector<Range> all(queries.length);
  for (int64_t index = 0; index < queries.length; ++index)
    all[index] =
        keys.findSeen(queries[queries.first + index], keys.columns, window);
  int64_t place = queries.first;
  for (std::span<const Range> rest = all; !rest.empty();) {
    int64_t count = 1;
    if (rest.front().size() > 0) {
      count = countInBand(rest);
      // Padding at the end would give each row a window of its own.
      if (int64_t right = makeBand(0, 0, rest.first(count)).window.right;
          right != Window::kUnbounded && right > window.right)
        count -= right - window.right;
      mask.bands.push_back(makeBand(mask.rows, place, rest.first(count)));
    } else {
      while (count < std::ssize(rest) && rest[count].size() == 0 &&
             queries[place + count][1] == queries[place][1])
        ++count;
      mask.blind.push_back({mask.rows,
                            {place, place + count},
                            keys.findSeen(queries[place], 2, {}),
                            {}});
    }
    place += count;
    rest = rest.subspan(count);
  }
  ++mask.rows;
}

} // namespace

BandedMask findBands(const Segments &queries, const Segments &keys,
                     Window window) {
  BandedMask mask;
  for (int64_t row = 0; row < std::max(queries.rows, keys.rows); ++row)
    addRow({queries, row, mask.queryOrder}, {keys, row, mask.keyOrder}, window,
           mask);
  return mask;
}

BandedMask findBands(int64_t queries, int64_t keys, Window window) {
  std::vector<int64_t> columns(2 * std::max(queries, keys));
  for (int64_t index = 0; index < std::max(queries, keys); ++index)
    columns[2 * index] = index;
  return findBands({columns.data(), 1, queries, 2},
                   {columns.data(), 1, keys, 2}, window);
}

} // namespace dsx
