// libtorch's fused attention kernels for CUDA, by their formulas. They demand
// what the real ones demand or silently assume, and like them rely on the
// output, the lse and the random state that their backward is given.

#include "test/gpu/doubles/Controls.h"
#include "test/gpu/doubles/TorchDevice.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/SDPBackend.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rand.h>
#include <torch/library.h>

namespace dsx::doubles {
namespace {

using at::Tensor;
using Scale = std::optional<double>;

enum Kernel : uint8_t { Efficient, Flash, Cudnn };

std::array<std::atomic<int64_t>, 3> calls;

void checkRows(const Tensor &tensor, const Tensor &query,
               bool mayBroadcast = false) {
  int64_t multiple = 16 / query.element_size();
  TORCH_CHECK(tensor.dim() == 4 && tensor.device() == query.device() &&
                  tensor.scalar_type() == query.scalar_type() &&
                  tensor.stride(3) == 1,
              "attention got a tensor of the wrong kind");
  TORCH_CHECK(mayBroadcast || tensor.size(3) % multiple == 0,
              "a head's width is not aligned");
  TORCH_CHECK(reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0,
              "attention got a misaligned pointer");
  for (int64_t dim = 0; dim < 3; ++dim)
    TORCH_CHECK(tensor.size(dim) == 1 || tensor.stride(dim) % multiple == 0,
                "attention got a misaligned stride");
}

Tensor toHost(const Tensor &tensor) { return tensor.cpu().to(at::kFloat); }

struct Problem {
  Problem(Kernel kernel, const Tensor &query, const Tensor &key,
          const Tensor &value, const Tensor &bias, bool causal, double dropout,
          Scale given)
      : options(query.options()), groups(key.size(1)), dropout(dropout),
        scale(given.value_or(1 / std::sqrt(query.size(3)))) {
    ++calls[kernel];
    bool flash = kernel != Efficient;
    for (const Tensor &tensor : {query, key, value})
      checkRows(tensor, query);
    TORCH_CHECK(query.element_size() <= (flash ? 2 : 4) && dropout < 1,
                "no kernel found to launch");
    TORCH_CHECK(flash ? query.size(3) == value.size(3) && query.size(3) <= 256
                      : query.size(1) == groups,
                "the kernel does not take these heads");
    queries = toHost(query);
    keys = toHost(key).repeat_interleave(query.size(1) / groups, 1);
    values = toHost(value).repeat_interleave(query.size(1) / groups, 1);
    scores = queries.matmul(keys.mT()) * scale;
    if (bias.defined()) {
      checkRows(bias, query, /*mayBroadcast=*/true);
      TORCH_CHECK(bias.sizes() == scores.sizes(), "attn_bias: wrong shape");
      scores += toHost(bias);
      // The kernel works in powers of two, and may overflow on the way there.
      scores.masked_fill_((scores * M_LOG2E).isneginf(), -INFINITY);
    }
    // Flash's diagonal ends at the last key.
    int64_t diagonal = !causal           ? key.size(2)
                       : kernel == Flash ? key.size(2) - query.size(2)
                                         : 0;
    future =
        at::ones({query.size(2), key.size(2)}, at::kBool).triu(diagonal + 1);
    scores.masked_fill_(future, -INFINITY);
  }

  Tensor drawFactors(const Tensor &state) const {
    if (dropout == 0)
      return at::ones({});
    Tensor words = state.cpu();
    uint64_t seed = *static_cast<const uint64_t *>(words.const_data_ptr());
    return at::rand(scores.sizes(), at::detail::createCPUGenerator(seed))
               .ge(dropout) /
           (1 - dropout);
  }

  /// The output, the lse and the random state, on the host.
  std::array<Tensor, 3> runForward() const {
    Tensor state = at::empty({2}, at::kLong);
    if (dropout > 0)
      state.random_();
    Tensor lse = scores.logsumexp(-1, true).nan_to_num(0, 0, 0);
    return {((scores - lse).exp() * drawFactors(state)).matmul(values),
            lse.squeeze(-1), state};
  }

  std::array<Tensor, 4> runBackward(const Tensor &outputGrad,
                                    const Tensor &output, const Tensor &lse,
                                    const Tensor &state) const {
    for (const Tensor &tensor : {outputGrad, output})
      checkRows(tensor, output);
    TORCH_CHECK(lse.is_contiguous() && lse.scalar_type() == at::kFloat,
                "the lse must be dense floats");
    Tensor grad = toHost(outputGrad), factors = drawFactors(state);
    Tensor weights =
        (scores - toHost(lse).narrow(2, 0, scores.size(2)).unsqueeze(-1)).exp();
    Tensor scoreGrad = weights * (grad.matmul(values.mT()) * factors -
                                  (grad * toHost(output)).sum(-1, true));
    auto byGroup = [&](const Tensor &tensor) {
      return tensor.unflatten(1, {groups, -1}).sum(2).to(options);
    };
    return {(scoreGrad.matmul(keys) * scale).to(options),
            byGroup(scoreGrad.mT().matmul(queries) * scale),
            byGroup((weights * factors).mT().matmul(grad)),
            scoreGrad.masked_fill(future, NAN).to(options)};
  }

  Tensor packHeads(const Tensor &output) const {
    return output.transpose(1, 2).contiguous().to(options).transpose(1, 2);
  }

  Emulation emulation;
  at::TensorOptions options;
  int64_t groups;
  double dropout;
  double scale;
  Tensor queries, keys, values, scores, future;
};

std::tuple<Tensor, Tensor, Tensor, Tensor, c10::SymInt, c10::SymInt, Tensor,
           Tensor, Tensor>
runFlash(const Tensor &query, const Tensor &key, const Tensor &value,
         double dropout, bool causal, bool, Scale scale) {
  Problem problem(Flash, query, key, value, {}, causal, dropout, scale);
  auto [output, lse, state] = problem.runForward();
  state = state.view(at::kUInt64).to(query.device());
  return {problem.packHeads(output),
          lse.to(query.device()),
          {},
          {},
          query.size(2),
          key.size(2),
          state,
          state[0],
          {}};
}

std::tuple<Tensor, Tensor, Tensor>
runFlashBackward(const Tensor &grad, const Tensor &query, const Tensor &key,
                 const Tensor &value, const Tensor &output, const Tensor &lse,
                 const Tensor &, const Tensor &, int64_t, int64_t,
                 double dropout, bool causal, const Tensor &state,
                 const Tensor &, Scale scale) {
  TORCH_CHECK(lse.sizes() == query.sizes().slice(0, 3),
              "the lse has the wrong shape");
  auto grads = Problem(Flash, query, key, value, {}, causal, dropout, scale)
                   .runBackward(grad, output, lse, state);
  return {grads[0], grads[1], grads[2]};
}

std::tuple<Tensor, Tensor, Tensor, Tensor>
runEfficient(const Tensor &query, const Tensor &key, const Tensor &value,
             const std::optional<Tensor> &bias, bool wantsLse, double dropout,
             bool causal, Scale scale) {
  Problem problem(Efficient, query, key, value, bias.value_or(Tensor()), causal,
                  dropout, scale);
  auto [output, lse, state] = problem.runForward();
  lse = wantsLse ? at::constant_pad_nd(lse, {0, -query.size(2) & 31}, INFINITY)
                 : lse.narrow(2, 0, 0);
  return {problem.packHeads(output), lse.to(query.device()), state[0],
          state[1]};
}

std::tuple<Tensor, Tensor, Tensor, Tensor>
runEfficientBackward(const Tensor &grad, const Tensor &query, const Tensor &key,
                     const Tensor &value, const Tensor &bias,
                     const Tensor &output, const Tensor &lse,
                     const Tensor &state, const Tensor &, double dropout,
                     std::array<bool, 4> wanted, bool causal, Scale scale) {
  TORCH_CHECK(lse.size(2) % 32 == 0, "LSE is not correctly aligned");
  TORCH_CHECK(output.transpose(1, 2).is_contiguous(),
              "the output's heads must lie side by side");
  auto grads =
      Problem(Efficient, query, key, value, bias, causal, dropout, scale)
          .runBackward(grad, output, lse, state);
  return {grads[0], grads[1], grads[2], wanted[3] ? grads[3] : Tensor()};
}

int64_t choose(const Tensor &, const Tensor &, const Tensor &,
               const std::optional<Tensor> &, double, bool, Scale, bool) {
  return static_cast<int64_t>(at::SDPBackend::cudnn_attention);
}

std::tuple<Tensor, Tensor, Tensor, Tensor, c10::SymInt, c10::SymInt, Tensor,
           Tensor, Tensor>
runCudnn(const Tensor &query, const Tensor &key, const Tensor &value,
         const std::optional<Tensor> &, bool, double, bool causal, bool,
         Scale scale) {
  Problem problem(Cudnn, query, key, value, {}, causal, 0, scale);
  auto [output, lse, state] = problem.runForward();
  return {at::empty_like(query).copy_(output),
          lse.unsqueeze(3).to(query.device()),
          {},
          {},
          query.size(2),
          key.size(2),
          {},
          {},
          {}};
}

std::tuple<Tensor, Tensor, Tensor>
runCudnnBackward(const Tensor &grad, const Tensor &query, const Tensor &key,
                 const Tensor &value, const Tensor &output, const Tensor &lse,
                 const Tensor &, const Tensor &, const Tensor &, const Tensor &,
                 const Tensor &, int64_t, int64_t, double, bool causal,
                 Scale scale) {
  TORCH_CHECK(lse.dim() == 4, "the lse has the wrong shape");
  TORCH_CHECK(output.strides() == at::empty_like(query).strides() &&
                  grad.strides() == output.strides(),
              "the output and its gradient must lie as the queries do");
  auto grads = Problem(Cudnn, query, key, value, {}, causal, 0, scale)
                   .runBackward(grad, output, lse.squeeze(3), {});
  return {grads[0], grads[1], grads[2]};
}

} // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_fused_sdp_choice", choose);
  library.impl("_scaled_dot_product_cudnn_attention", runCudnn);
  library.impl("_scaled_dot_product_cudnn_attention_backward",
               runCudnnBackward);
  library.impl("_scaled_dot_product_flash_attention", runFlash);
  library.impl("_scaled_dot_product_flash_attention_backward",
               runFlashBackward);
  library.impl("_scaled_dot_product_efficient_attention", runEfficient);
  library.impl("_scaled_dot_product_efficient_attention_backward",
               runEfficientBackward);
}

} // namespace dsx::doubles

int64_t dsxCountAttention(int kernel) { return dsx::doubles::calls.at(kernel); }
