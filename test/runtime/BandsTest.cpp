// Compares the bands of drawn segments with the rule that they stand for.

#include "runtime/libtorch/Bands.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

using namespace dsx;

namespace {

constexpr int64_t kColumns = 3;

std::set<std::pair<int64_t, int64_t>> listSeen(const BandedMask &mask) {
  std::set<std::pair<int64_t, int64_t>> seen;
  for (const Band &band : mask.bands)
    for (int64_t query = 0; query < band.queries.size(); ++query) {
      Range keys = band.findKeys(query);
      EXPECT_GT(keys.size(), 0);
      for (int64_t key :
           mask.listKeys(band.keys).subspan(keys.begin, keys.size()))
        EXPECT_TRUE(
            seen.emplace(mask.listQueries(band.queries)[query], key).second);
    }
  return seen;
}

} // namespace

TEST(BandsTest, HoldWhatIsSeenAndNothingElse) {
  for (unsigned seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 generator(seed);
    auto draw = [&](int64_t end) {
      return static_cast<int64_t>(generator() % end);
    };
    std::array<std::vector<int64_t>, 2> sides;
    bool isWild = seed % 2;
    for (std::vector<int64_t> &side : sides)
      for (int64_t index = 0, length = 1 + draw(20); index < length; ++index)
        side.insert(side.end(), {isWild ? draw(12) : index, draw(8) / 7,
                                 isWild ? draw(2) : index / 9});
    auto drawSide = [&] { return draw(2) ? Window::kUnbounded : draw(4); };
    Window window{drawSide(), drawSide()};
    auto view = [](const std::vector<int64_t> &side) {
      return Segments{side.data(), 1, std::ssize(side) / kColumns, kColumns};
    };
    BandedMask mask = findBands(view(sides[0]), view(sides[1]), window);

    std::set<std::pair<int64_t, int64_t>> expected;
    for (int64_t query = 0; query < view(sides[0]).length; ++query)
      for (int64_t key = 0; key < view(sides[1]).length; ++key) {
        const int64_t *asker = &sides[0][query * kColumns];
        const int64_t *asked = &sides[1][key * kColumns];
        if (asker[1] == asked[1] && asker[2] == asked[2] &&
            *asked >= *asker - window.left && *asked <= *asker + window.right)
          expected.emplace(query, key);
      }
    EXPECT_EQ(listSeen(mask), expected);
    int64_t queries = 0;
    for (const std::vector<Band> *bands : {&mask.bands, &mask.blind})
      for (const Band &band : *bands)
        queries += band.queries.size();
    EXPECT_EQ(queries, view(sides[0]).length);
  }
}

TEST(BandsTest, AWindowIsOneBand) {
  BandedMask mask = findBands(100, 100, {7, 0});
  ASSERT_EQ(mask.bands.size(), 1);
  EXPECT_EQ(mask.bands[0].window, (Window{7, 0}));
}

TEST(BandsTest, PaddingOnTheRightIsABandOfItsOwn) {
  std::vector<int64_t> queries, keys;
  for (int64_t index = 0; index < 9; ++index) {
    queries.insert(queries.end(), {index, 0, 1});
    keys.insert(keys.end(), {index, 0, index < 5});
  }
  BandedMask mask = findBands({queries.data(), 1, 9, kColumns},
                              {keys.data(), 1, 9, kColumns}, {.right = 0});
  ASSERT_EQ(mask.bands.size(), 2);
  EXPECT_EQ(mask.bands[0].window, Window{.right = 0});
  EXPECT_EQ(mask.bands[1].window, Window());
  EXPECT_EQ(mask.bands[1].keys.size(), 5);
}
