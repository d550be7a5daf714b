// Runs a banded mask as many small attentions, each with no mask, a causal one
// or a small dense one.

#include "runtime/libtorch/Attention.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>

namespace dsx {
namespace {

/// Narrow tiles skip more, and wide ones suit the kernels.
constexpr int64_t kFewestQueries = 64, kMostQueries = 256;

/// Some tokens of one row, or of all rows.
class Selection {
public:
  Selection(const BandedMask &mask, int64_t row,
            std::span<const int64_t> tokens, const at::Tensor &like)
      : row(mask.rows == 1 ? -1 : row), first(tokens.front()),
        count(std::ssize(tokens)) {
    auto jumps = [](int64_t token, int64_t next) { return next != token + 1; };
    if (std::ranges::adjacent_find(tokens, jumps) != tokens.end())
      indices = upload(tokens, like);
  }

  at::Tensor read(const at::Tensor &tensor) const {
    return indices.defined() ? ofRow(tensor).index_select(2, indices)
                             : ofRow(tensor).narrow(2, first, count);
  }

  /// Finishes a write to what `read` gave.
  void write(const at::Tensor &tensor, const at::Tensor &part) const {
    if (indices.defined())
      ofRow(tensor).index_copy_(2, indices, part);
  }

  void fill(const at::Tensor &tensor, double value) const {
    write(tensor, read(tensor).fill_(value));
  }

  void add(const at::Tensor &tensor, const at::Tensor &term) const {
    write(tensor, read(tensor).add_(term));
  }

  int64_t row, first;

private:
  at::Tensor ofRow(const at::Tensor &tensor) const {
    return row < 0 ? tensor : tensor.narrow(0, row, 1);
  }

  int64_t count;
  at::Tensor indices;
};

class Tiling {
public:
  Tiling(const Attention &whole, const BandedMask &mask,
         const AttentionKernel &kernel)
      : whole(whole), mask(mask), kernel(kernel) {}

  void run(const Band &band) {
    int64_t queries = band.queries.size(), keys = band.keys.size();
    bool isCausal =
        band.window == Window{Window::kUnbounded, 0} && queries == keys;
    // The plain formula would compute what a causal mask hides.
    bool skipsItself = whole.isStandard() && whole.dropout == 0;
    if (band.window == Window() || (isCausal && skipsItself))
      return runTile(band, {0, queries}, isCausal, {});
    int64_t step = std::clamp(band.findKeys(queries / 2).size() / 4,
                              kFewestQueries, kMostQueries);
    for (int64_t first = 0; first < queries; first += step) {
      Range tile{first, std::min(first + step, queries)};
      runTile(band, tile, false, findBias(band, tile));
    }
  }

private:
  static Range findKeys(const Band &band, Range tile) {
    return {band.findKeys(tile.begin).begin, band.findKeys(tile.end - 1).end};
  }

  /// Within a window, one tile's is the next one's.
  at::Tensor findBias(const Band &band, Range tile) {
    Range keys = findKeys(band, tile);
    int64_t diagonal =
        tile.begin + band.keys.size() - band.queries.size() - keys.begin;
    std::array shape{tile.size(), keys.size(),
                     std::max(diagonal - band.window.left, -tile.size()),
                     std::min(diagonal + band.window.right, keys.size())};
    if (shape != std::exchange(biasShape, shape)) {
      at::Tensor hidden = at::full({shape[0], shape[1]}, kHidden,
                                   whole.query.options().dtype(whole.wide));
      bias = hidden.tril(shape[2] - 1).add_(hidden.triu(shape[3] + 1));
    }
    return bias;
  }

  void runTile(const Band &band, Range tile, bool causal,
               const at::Tensor &addend) const {
    Range seen = findKeys(band, tile);
    Selection queries(
        mask, band.row,
        mask.listQueries(band.queries).subspan(tile.begin, tile.size()),
        whole.query);
    Selection keys(mask, band.row,
                   mask.listKeys(band.keys).subspan(seen.begin, seen.size()),
                   whole.query);
    Attention part = whole;
    for (at::Tensor *tensor :
         {&part.query, &part.output, &part.lse, &part.grad, &part.queryGrad})
      if (tensor->defined())
        *tensor = queries.read(*tensor);
    part.key = keys.read(whole.key);
    part.value = keys.read(whole.value);
    if (addend.defined())
      part.mask = addend.expand(part.getScoreShape());
    part.causal = causal;
    part.firstSequence += std::max<int64_t>(queries.row, 0);
    part.queryPositions = whole.queryPositions.skip(queries.first);
    part.keyPositions = whole.keyPositions.skip(keys.first);
    if (!whole.isBackward()) {
      kernel(part);
      queries.write(whole.output, part.output);
      return queries.write(whole.lse, part.lse);
    }
    part.keyGrad = at::empty_like(part.key);
    part.valueGrad = at::empty_like(part.value);
    kernel(part);
    queries.write(whole.queryGrad, part.queryGrad);
    keys.add(whole.keyGrad, part.keyGrad);
    keys.add(whole.valueGrad, part.valueGrad);
  }

  const Attention &whole;
  const BandedMask &mask;
  const AttentionKernel &kernel;
  /// Its lengths, and its first and last diagonal.
  std::array<int64_t, 4> biasShape{};
  at::Tensor bias;
};

} // namespace

void runInTiles(const Attention &attention, const BandedMask &mask,
                std::span<const Band> bands, const AttentionKernel &kernel) {
  Tiling tiling(attention, mask, kernel);
  for (const Band &band : bands)
    tiling.run(band);
}

void clearResults(const Attention &attention, const BandedMask &mask) {
  if (attention.isBackward()) {
    attention.keyGrad.zero_();
    attention.valueGrad.zero_();
  }
  for (const Band &band : mask.blind) {
    Selection queries(mask, band.row, mask.listQueries(band.queries),
                      attention.query);
    queries.fill(
        attention.isBackward() ? attention.queryGrad : attention.output, 0);
    if (!attention.isBackward())
      queries.fill(attention.lse, kHidden);
  }
}

} // namespace dsx
