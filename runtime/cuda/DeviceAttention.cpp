// Brings operands into the forms that libtorch's fused kernels demand. With
// dropout, the choice of kernel follows from the operands alone, not from
// PyTorch's switches, so a backward makes the same one as its forward.

#include "runtime/cuda/DeviceAttention.h"

#include "runtime/libtorch/InPlace.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_backward.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/strides.h>

namespace dsx {
namespace {

/// The memory-efficient kernels keep the lse of whole blocks of queries.
constexpr int64_t kQueryBlock = 32;
/// cuDNN compiles a kernel for each shape, so it gets only round lengths, of
/// which there are few, and only long ones, where it gains most.
constexpr int64_t kCudnnLengthStep = 128, kCudnnShortest = 512;
constexpr int64_t kCudnnWidest = 128;

at::Tensor withStrides(const at::Tensor &tensor, at::IntArrayRef strides) {
  bool fits = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    fits &= tensor.size(dim) == 1 || tensor.stride(dim) == strides[dim];
  return fits ? tensor.as_strided(tensor.sizes(), strides)
              : at::empty_strided(tensor.sizes(), strides, tensor.options())
                    .copy_(tensor);
}

/// With each position's heads side by side, as the kernels write them.
at::Tensor packHeads(const at::Tensor &tensor) {
  at::Tensor padded = padRows(tensor, kAlignment);
  int64_t width = padded.size(3), position = padded.size(1) * width;
  return withStrides(padded, {padded.size(2) * position, width, position, 1});
}

/// Zeros that widen a head change no score and no other result.
at::Tensor alignRows(const at::Tensor &tensor) {
  bool fits = tensor.stride(3) == 1 && tensor.size(3) % kAlignment == 0 &&
              reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
  for (int64_t stride : tensor.strides().slice(0, 3))
    fits = fits && stride > 0 && stride % kAlignment == 0;
  return fits ? tensor : packHeads(tensor);
}

/// Flash's causal mask ends at the last key, and ours starts at the first.
bool suitsDenseFlash(const Attention &attention) {
  const at::Tensor &query = attention.query;
  return suitsFlash(attention) && query.size(0) <= kFlashMostSequences &&
         (!attention.causal || query.size(2) == attention.key.size(2));
}

/// What a forward kernel leaves for its backward.
struct Saved {
  at::Tensor output;
  at::Tensor lse;
  at::Tensor seed;
  at::Tensor offset;
};

class FusedAttention : Attention {
public:
  explicit FusedAttention(const Attention &attention)
      : Attention(attention), flash(suitsDenseFlash(attention)),
        queries(alignRows(query)), keys(spreadHeads(key)),
        values(spreadHeads(value)), bias(alignBias()), cudnn(suitsCudnn()) {}

  void runForward() const {
    std::vector<at::Tensor> results = computeInto({output, lse}, [&] {
      Saved saved = callForward();
      return std::vector{saved.output, saved.lse};
    });
    storeResult(output, results[0].narrow(3, 0, value.size(3)));
    storeResult(lse, results[1].narrow(2, 0, query.size(2)));
  }

  void runBackward() const {
    // Only a forward kernel can describe its dropout mask, so it runs again.
    Saved saved = readSaved();
    if (dropout > 0) {
      Saved again = callForward();
      saved.seed = again.seed;
      saved.offset = again.offset;
    }
    at::Tensor rows = layOutAsOutput(grad);
    std::vector<at::Tensor> grads =
        computeInto({queryGrad, keyGrad, valueGrad},
                    [&] { return callBackward(rows, saved); });
    storeHeads(grads[0], queryGrad);
    storeHeads(grads[1], keyGrad);
    storeHeads(grads[2], valueGrad);
    if (maskGrad.defined()) {
      // The kernel does not visit what causality hides.
      at::Tensor seen = causal ? grads[3].tril() : grads[3];
      maskGrad.copy_(seen.to(wide).sum_to_size(maskGrad.sizes()));
    }
  }

private:
  /// It takes flash's place where eager PyTorch would choose it too, which
  /// knows the chips and versions that it is good on.
  bool suitsCudnn() const {
    for (int64_t length : {query.size(2), key.size(2)})
      if (length < kCudnnShortest || length % kCudnnLengthStep != 0)
        return false;
    return flash && dropout == 0 && query.size(3) <= kCudnnWidest &&
           !at::globalContext().deterministicAlgorithms() &&
           at::globalContext().userEnabledCuDNNSDP() &&
           at::_fused_sdp_choice(queries, keys, values, std::nullopt, 0, causal,
                                 scale,
                                 /*enable_gqa=*/true) ==
               static_cast<int64_t>(at::SDPBackend::cudnn_attention);
  }

  /// libtorch finds cuDNN's kernel for a backward by the queries' strides, and
  /// takes the output to follow them.
  at::Tensor layOutAsOutput(const at::Tensor &tensor) const {
    return cudnn ? withStrides(padRows(tensor, kAlignment),
                               at::infer_dense_strides(queries.sizes(),
                                                       queries.strides()))
                 : packHeads(tensor);
  }

  /// Only flash lets heads share their keys.
  at::Tensor spreadHeads(const at::Tensor &tensor) const {
    int64_t copies = query.size(1) / tensor.size(1);
    if (flash || copies == 1)
      return alignRows(tensor);
    return alignRows(
        tensor.unsqueeze(2).expand({-1, -1, copies, -1, -1}).flatten(1, 2));
  }

  static void storeHeads(const at::Tensor &heads, const at::Tensor &place) {
    at::Tensor own = heads.narrow(3, 0, place.size(3));
    bool spread = own.size(1) != place.size(1);
    storeResult(place,
                spread ? own.unflatten(1, {place.size(1), -1}).sum(2) : own);
  }

  std::optional<at::Tensor> alignBias() const {
    at::ScalarType type = query.scalar_type();
    bool narrows = mask.defined() && mask.is_floating_point() &&
                   mask.scalar_type() != type;
    std::optional<at::Tensor> addend = makeBias(narrows ? wide : type);
    if (!addend)
      return std::nullopt;
    if (mask.is_floating_point()) {
      // Neither rounding nor the kernel's factor of log2(e) may turn "very
      // unlikely" into "hidden". A power of two comes back exactly in the lse.
      double lowest = type == at::kHalf
                          ? double{std::numeric_limits<at::Half>::lowest()}
                          : -0x1p126;
      addend =
          addend->where(addend->isinf(), addend->clamp_min(lowest)).to(type);
    }
    Shape shape = addend->sizes().vec();
    shape[3] = (key.size(2) + kAlignment - 1) / kAlignment * kAlignment;
    return at::empty(shape, addend->options())
        .zero_()
        .narrow(3, 0, key.size(2))
        .copy_(*addend)
        .expand(getScoreShape());
  }

  Saved readSaved() const {
    // The kernels read the random state only if they drop.
    at::TensorOptions state =
        flash ? query.options().dtype(cudnn ? at::kLong : at::kUInt64)
              : at::dtype(at::kLong);
    at::Tensor sums = padRows(lse, flash ? 1 : kQueryBlock, -kHidden);
    return {layOutAsOutput(output),
            withStrides(sums, c10::contiguous_strides(sums.sizes())),
            at::empty(flash ? Shape{2} : Shape{}, state), at::empty({}, state)};
  }

  std::vector<at::Tensor> callBackward(const at::Tensor &rows,
                                       const Saved &saved) const {
    std::vector<at::Tensor> grads(4);
    if (cudnn)
      std::tie(grads[0], grads[1], grads[2]) =
          at::_scaled_dot_product_cudnn_attention_backward(
              rows, queries, keys, values, saved.output, saved.lse.unsqueeze(3),
              saved.seed, saved.offset, {}, {}, {}, query.size(2), key.size(2),
              0, causal, scale);
    else if (flash)
      std::tie(grads[0], grads[1], grads[2]) =
          at::_scaled_dot_product_flash_attention_backward(
              rows, queries, keys, values, saved.output, saved.lse, {}, {},
              query.size(2), key.size(2), dropout, causal, saved.seed,
              saved.offset, scale);
    else
      std::tie(grads[0], grads[1], grads[2], grads[3]) =
          at::_scaled_dot_product_efficient_attention_backward(
              rows, queries, keys, values, bias.value_or(at::Tensor()),
              saved.output, saved.lse, saved.seed, saved.offset, dropout,
              {true, true, true, maskGrad.defined()}, causal, scale);
    return grads;
  }

  Saved callForward() const {
    Saved saved;
    lendGenerator(*this, getPartKey(), [&] { saved = callKernel(); });
    return saved;
  }

  Saved callKernel() const {
    if (cudnn) {
      auto results = at::_scaled_dot_product_cudnn_attention(
          queries, keys, values, std::nullopt, /*compute_log_sumexp=*/true, 0,
          causal, /*return_debug_mask=*/false, scale);
      return {get<0>(results), get<1>(results).flatten(2), {}, {}};
    }
    if (flash) {
      auto results = at::_scaled_dot_product_flash_attention(
          queries, keys, values, dropout, causal,
          /*return_debug_mask=*/false, scale);
      return {get<0>(results), get<1>(results), get<6>(results),
              get<7>(results)};
    }
    auto [result, logSum, seed, offset] =
        at::_scaled_dot_product_efficient_attention(queries, keys, values, bias,
                                                    /*compute_log_sumexp=*/true,
                                                    dropout, causal, scale);
    return {result, logSum, seed, offset};
  }

  using Shape = std::vector<int64_t>;

  bool flash;
  /// The operands as the kernel takes them.
  at::Tensor queries;
  at::Tensor keys;
  at::Tensor values;
  std::optional<at::Tensor> bias;
  bool cudnn;
};

} // namespace

at::Tensor padRows(const at::Tensor &tensor, int64_t multiple, double with) {
  int64_t lacking = (multiple - tensor.size(-1) % multiple) % multiple;
  return lacking ? at::constant_pad_nd(tensor, {0, lacking}, with) : tensor;
}

bool suitsFlash(const Attention &attention) {
  // On some chips, its backward lacks the shared memory for the others.
  int64_t width = std::max(attention.key.size(3), attention.value.size(3));
  bool fits =
      width <= 192 || (width > 224 && width <= 256 && attention.dropout == 0);
  return attention.query.element_size() == 2 && !attention.mask.defined() &&
         attention.isStandard() && attention.dropout < 1 && fits;
}

void lendGenerator(const Attention &attention, uint64_t seed,
                   const std::function<void()> &kernel) {
  if (attention.dropout == 0)
    return kernel();
  at::Generator generator =
      at::globalContext().defaultGenerator(attention.query.device());
  at::Tensor before = generator.get_state();
  auto restore = c10::make_scope_exit([&] { generator.set_state(before); });
  generator.set_current_seed(seed);
  kernel();
}

void runDeviceAttention(const Attention &attention) {
  auto runFused = [](const Attention &each) {
    FusedAttention fused(each);
    each.isBackward() ? fused.runBackward() : fused.runForward();
  };
  // The fused kernels also refuse to drop everything.
  if (attention.wide == at::kDouble || attention.dropout >= 1 ||
      !attention.isStandard())
    runPlainAttention(attention);
  else if (suitsDenseFlash(attention))
    runWithEqualWidths(attention, runFused);
  else
    runFused(attention);
}

} // namespace dsx
