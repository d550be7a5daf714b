// Brings operands into the forms that libtorch's fused kernels memory. With
// dropout, the choice of kernel follows from the operands alone, not from
// PyTorch's switches, so a backward makes the same one as its forward.

#include "runtime/cuda/DeviceAttention.h"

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

namespace dsx {
namespace {

/// Rows must start at multiples of this many elements.
constexpr int64_t kAlignment = 8;
/// The memory-efficient kernels keep the lse of whole blocks of queries.
constexpr int64_t kQueryBlock = 32;
constexpr int64_t kFlashMostSequences = 65535;
/// cuDNN compiles a kernel for each shape, so it gets only round lengths, of
/// which there are few, and only long ones, where it gains most.
constexpr int64_t kCudnnLengthStep = 128, kCudnnShortest = 512;
constexpr int64_t kCudnnWidest = 128;

at::Tensor padRows(const at::Tensor &tensor, int64_t multiple,
                   double with = 0) {
  int64_t lacking = (multiple - tensor.size(-1) % multiple) % multiple;
  return lacking ? at::constant_pad_nd(tensor, {0, lacking}, with) : tensor;
}

at::Tensor withStrides(const at::Tensor &tensor, at::IntArrayRef strides) {
  bool fits = tensor.strides() == strides &&
              reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
  return fits ? tensor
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
      : Attention(attention), flash(suitsFlash()), queries(alignRows(query)),
        keys(spreadHeads(key)), values(spreadHeads(value)), bias(alignBias()),
        cudnn(suitsCudnn()) {}

  void runForward() const {
    Saved saved = callForward();
    task.getOutput(0).copy_(saved.output.narrow(3, 0, value.size(3)));
    task.getOutput(1).copy_(saved.lse.narrow(2, 0, query.size(2)));
  }

  void runBackward() const {
    // Only a forward kernel can describe its dropout mask, so it runs again.
    Saved saved = readSaved();
    if (action.dropout() > 0) {
      Saved again = callForward();
      saved.seed = again.seed;
      saved.offset = again.offset;
    }
    at::Tensor grad = layOutAsOutput(task.getInput(0));
    std::array<at::Tensor, 4> grads;
    if (cudnn)
      std::tie(grads[0], grads[1], grads[2]) =
          at::_scaled_dot_product_cudnn_attention_backward(
              grad, queries, keys, values, saved.output, saved.lse.unsqueeze(3),
              saved.seed, saved.offset, {}, {}, {}, query.size(2), key.size(2),
              0, action.causal(), action.scale());
    else if (flash)
      std::tie(grads[0], grads[1], grads[2]) =
          at::_scaled_dot_product_flash_attention_backward(
              grad, queries, keys, values, saved.output, saved.lse, {}, {},
              query.size(2), key.size(2), action.dropout(), action.causal(),
              saved.seed, saved.offset, action.scale());
    else
      std::tie(grads[0], grads[1], grads[2], grads[3]) =
          at::_scaled_dot_product_efficient_attention_backward(
              grad, queries, keys, values, bias.value_or(at::Tensor()),
              saved.output, saved.lse, saved.seed, saved.offset,
              action.dropout(), {true, true, true, wantsMaskGrad()},
              action.causal(), action.scale());
    for (size_t index = 0; index < 3; ++index)
      storeHeads(grads[index], task.getOutput(index));
    if (wantsMaskGrad()) {
      // The kernel does not visit what causality hides.
      at::Tensor seen = action.causal() ? grads[3].tril() : grads[3];
      at::Tensor place = task.getOutput(3);
      place.copy_(seen.to(wide).sum_to_size(place.sizes()));
    }
  }

private:
  /// Flash's causal mask ends at the last key, and ours starts at the first.
  bool suitsFlash() const {
    // On some chips, its backward lacks the shared memory for the others.
    int64_t width = query.size(3);
    bool fits =
        width <= 192 || (width > 224 && width <= 256 && action.dropout() == 0);
    return query.element_size() == 2 && !mask.defined() &&
           width == value.size(3) && fits &&
           query.size(0) <= kFlashMostSequences &&
           (!action.causal() || query.size(2) == key.size(2));
  }

  /// It takes flash's place where eager PyTorch would choose it too, which
  /// knows the chips and versions that it is good on.
  bool suitsCudnn() const {
    for (int64_t length : {query.size(2), key.size(2)})
      if (length < kCudnnShortest || length % kCudnnLengthStep != 0)
        return false;
    return flash && action.dropout() == 0 && query.size(3) <= kCudnnWidest &&
           at::globalContext().userEnabledCuDNNSDP() &&
           at::_fused_sdp_choice(queries, keys, values, std::nullopt, 0,
                                 action.causal(), action.scale(),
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

  void storeHeads(const at::Tensor &grad, const at::Tensor &place) const {
    at::Tensor own = grad.narrow(3, 0, place.size(3));
    bool spread = own.size(1) != place.size(1);
    place.copy_(spread ? own.unflatten(1, {place.size(1), -1}).sum(2) : own);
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
    at::Tensor lse = task.getInput(2);
    // The kernels read the random state only if they drop.
    at::TensorOptions state =
        flash ? query.options().dtype(cudnn ? at::kLong : at::kUInt64)
              : at::dtype(at::kLong);
    return {layOutAsOutput(task.getInput(1)),
            padRows(lse, flash ? 1 : kQueryBlock, -kHidden)
                .clone(at::MemoryFormat::Contiguous),
            at::empty(flash ? Shape{2} : Shape{}, state), at::empty({}, state)};
  }

  /// The kernels take no generator, so the default one is lent to them.
  Saved callForward() const {
    if (action.dropout() == 0)
      return callKernel();
    at::Generator generator = at::globalContext().defaultGenerator(task.device);
    at::Tensor before = generator.get_state();
    auto restore = c10::make_scope_exit([&] { generator.set_state(before); });
    generator.set_current_seed(getPartKey());
    return callKernel();
  }

  Saved callKernel() const {
    if (cudnn) {
      auto results = at::_scaled_dot_product_cudnn_attention(
          queries, keys, values, std::nullopt, /*compute_log_sumexp=*/true, 0,
          action.causal(), /*return_debug_mask=*/false, action.scale());
      return {get<0>(results), get<1>(results).flatten(2), {}, {}};
    }
    if (flash) {
      auto results = at::_scaled_dot_product_flash_attention(
          queries, keys, values, action.dropout(), action.causal(),
          /*return_debug_mask=*/false, action.scale());
      return {get<0>(results), get<1>(results), get<6>(results),
              get<7>(results)};
    }
    auto [output, lse, seed, offset] =
        at::_scaled_dot_product_efficient_attention(
            queries, keys, values, bias, /*compute_log_sumexp=*/true,
            action.dropout(), action.causal(), action.scale());
    return {output, lse, seed, offset};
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

void runDeviceAttention(const Attention &attention) {
  // The fused kernels also refuse to drop everything.
  if (attention.wide == at::kDouble || attention.action.dropout() >= 1)
    runPlainAttention(attention);
  else if (attention.action.backward())
    FusedAttention(attention).runBackward();
  else
    FusedAttention(attention).runForward();
}

} // namespace dsx
