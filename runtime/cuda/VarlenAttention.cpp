// A band is a sequence to libtorch's variable-length flash kernels, and all
// bands of one window are one call. Where those are all the tokens in their
// order, as in a packed batch, nothing is gathered.

#include "runtime/cuda/DeviceAttention.h"

#include "runtime/libtorch/InPlace.h"

#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/empty.h>

#include <ranges>

namespace dsx {
namespace {

/// Keys that several bands see are gathered for each. Beyond this many times
/// the batch's keys, a call is full.
constexpr int64_t kMostKeyCopies = 2;

/// The queries or the keys of a call.
class Side {
public:
  void add(int64_t row, int64_t length, std::span<const int64_t> band) {
    for (int64_t token : band)
      tokens.push_back(row * length + token);
    offsets.push_back(std::ssize(tokens));
    longest = std::max(longest, std::ssize(band));
  }

  /// `like` is any of its tensors, `[b, h, n, d]`.
  void finish(const at::Tensor &like) {
    cumulative = upload(offsets, like).to(at::kInt);
    if (std::ranges::equal(
            tokens, std::views::iota(int64_t{0}, like.size(0) * like.size(2))))
      return;
    at::Tensor flat = upload(tokens, like);
    indices = {flat.div(like.size(2), "floor"), flat.remainder(like.size(2))};
  }

  /// From `[b, h, n, d]` to the kernels' `[tokens, h, d]`.
  at::Tensor read(const at::Tensor &tensor) const {
    at::Tensor byToken = tensor.transpose(1, 2);
    return indices.empty() ? byToken.flatten(0, 1).contiguous()
                           : byToken.index(indices);
  }

  /// Zeros that widen a head change no score and no other result.
  at::Tensor read(const at::Tensor &tensor, int64_t width) const {
    at::Tensor rows = padRows(read(tensor), width);
    bool fits = reinterpret_cast<uintptr_t>(rows.const_data_ptr()) % 16 == 0;
    return fits ? rows : rows.clone();
  }

  void write(const at::Tensor &tensor, const at::Tensor &padded,
             bool adds = false) const {
    at::Tensor byToken = tensor.transpose(1, 2);
    at::Tensor rows = padded.narrow(2, 0, tensor.size(3));
    if (!indices.empty()) {
      byToken.index_put_(indices, rows, adds);
      return;
    }
    rows = rows.unflatten(0, {byToken.size(0), byToken.size(1)});
    if (adds)
      byToken.add_(rows);
    else
      storeResult(byToken, rows);
  }

  /// The tensor as the kernels would write it, if it is all theirs and can be.
  std::vector<at::Tensor> offer(const at::Tensor &tensor) const {
    at::Tensor byToken = tensor.transpose(1, 2);
    if (!indices.empty() || !byToken.is_contiguous())
      return {};
    return {byToken.flatten(0, 1)};
  }

  std::vector<int64_t> tokens, offsets{0};
  int64_t longest = 0;
  at::Tensor cumulative;

private:
  /// Of the rows and within them; none if those are all in order.
  c10::List<std::optional<at::Tensor>> indices;
};

/// Whether the band's queries see the same keys through `window`.
bool fits(const Band &band, Window window) {
  return (band.window.left == Window::kUnbounded
              ? window.left >= band.keys.size() - 1
              : window.left == band.window.left) &&
         (band.window.right == Window::kUnbounded
              ? window.right >= band.queries.size() - 1
              : window.right == band.window.right);
}

struct FlashCall {
  void run(const Attention &attention, uint64_t seed) const {
    int64_t width = std::max(attention.key.size(3), attention.value.size(3));
    width = (width + kAlignment - 1) / kAlignment * kAlignment;
    at::Tensor query = queries.read(attention.query, width);
    at::Tensor key = keys.read(attention.key, width);
    at::Tensor value = keys.read(attention.value, width);
    // The kernels take these as bounds, but also read an open window as one of
    // `mostKeys`, and treat single queries apart.
    int64_t mostQueries = std::max<int64_t>(queries.longest, 2);
    int64_t mostKeys = std::max(mostQueries, keys.longest);
    auto side = [](int64_t bound) {
      return bound == Window::kUnbounded ? -1 : bound;
    };
    int64_t left = side(window.left), right = side(window.right);
    at::Tensor output, lse, unused, debug;
    // The kernels read the random state only if they drop. Only a forward
    // kernel can describe its dropout mask, so a backward runs it again.
    at::Tensor state = at::empty({2}, query.options().dtype(at::kUInt64));
    auto callForward = [&] {
      lendGenerator(attention, seed, [&] {
        std::tie(output, lse, state, unused, debug) =
            at::_flash_attention_forward(
                query, key, value, queries.cumulative, keys.cumulative,
                mostQueries, mostKeys, attention.dropout, right == 0,
                /*return_debug_mask=*/false, attention.scale, left, right);
      });
      return std::vector{output};
    };
    if (!attention.isBackward())
      output = computeInto(queries.offer(attention.output), callForward)[0];
    else if (attention.dropout > 0)
      callForward();
    // The kernels' is `[h, tokens]`.
    at::Tensor wholeLse = attention.lse.unsqueeze(3);
    if (!attention.isBackward()) {
      queries.write(attention.output, output);
      return queries.write(wholeLse, lse.t().unsqueeze(2));
    }
    at::Tensor grad = queries.read(attention.grad, width);
    output = queries.read(attention.output, width);
    lse = queries.read(wholeLse).squeeze(2).t().contiguous();
    auto grads = computeInto(queries.offer(attention.queryGrad), [&] {
      auto [ofQuery, ofKey, ofValue] = at::_flash_attention_backward(
          grad, query, key, value, output, lse, queries.cumulative,
          keys.cumulative, mostQueries, mostKeys, attention.dropout, right == 0,
          state, at::empty({}, state.options()), attention.scale, left, right);
      return std::vector{ofQuery, ofKey, ofValue};
    });
    queries.write(attention.queryGrad, grads[0]);
    keys.write(attention.keyGrad, grads[1], /*adds=*/true);
    keys.write(attention.valueGrad, grads[2], /*adds=*/true);
  }

  Window window;
  Side queries, keys;
};

std::vector<FlashCall> planCalls(const Attention &attention,
                                 const BandedMask &mask) {
  auto [rows, heads, queries, keys] = attention.getScoreShape();
  std::vector<FlashCall> calls;
  auto add = [&](int64_t row, const Band &band) {
    auto call = std::ranges::find_if(calls, [&](const FlashCall &each) {
      return fits(band, each.window) &&
             std::ssize(each.queries.offsets) <= kFlashMostSequences &&
             std::ssize(each.keys.tokens) < kMostKeyCopies * rows * keys;
    });
    // Documents too short to show the window then share the call of the others.
    if (call == calls.end())
      call = calls.insert(
          call, {fits(band, attention.window) ? attention.window : band.window,
                 {},
                 {}});
    call->queries.add(row, queries, mask.listQueries(band.queries));
    call->keys.add(row, keys, mask.listKeys(band.keys));
  };
  for (int64_t row = 0; row < (mask.rows == 1 ? rows : 1); ++row)
    for (const Band &band : mask.bands)
      add(row + band.row, band);
  for (FlashCall &call : calls) {
    call.queries.finish(attention.query);
    call.keys.finish(attention.key);
  }
  return calls;
}

} // namespace

AttentionKernel planDeviceBands(std::shared_ptr<const BandedMask> mask) {
  return [mask = std::move(mask), calls = std::vector<FlashCall>()](
             const Attention &attention) mutable {
    if (!suitsFlash(attention))
      return runInTiles(attention, *mask, mask->bands, runDeviceAttention);
    if (calls.empty())
      calls = planCalls(attention, *mask);
    uint64_t seed = attention.getPartKey();
    for (const FlashCall &call : calls)
      call.run(attention, seed++);
  };
}

} // namespace dsx
