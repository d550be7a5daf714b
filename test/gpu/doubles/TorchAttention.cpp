// libtorch's fused attention kernels for CUDA, by their formulas. They demand
// what the real ones demand or silently assume, and like them rely on the
// output, the lse and the random state that their backward is given.

#include "test/gpu/doubles/Controls.h"
#include "test/gpu/doubles/TorchDevice.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ExpandUtils.h>
#include <ATen/SDPBackend.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/_flash_attention_backward_native.h>
#include <ATen/ops/_flash_attention_forward_native.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/ones_like.h>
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
          Scale given, int64_t left = -1, int64_t right = -1)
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
    Tensor all = at::ones_like(future);
    int64_t last = key.size(2) - query.size(2);
    if (left >= 0)
      future |= all.tril(last - left - 1);
    if (right >= 0)
      future |= all.triu(last + right + 1);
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
  std::array<Tensor, 3> runForward(Tensor state = {}) const {
    if (!state.defined()) {
      state = at::empty({2}, at::kLong);
      if (dropout > 0)
        state.random_();
    }
    Tensor lse = scores.logsumexp(-1, true).nan_to_num(0, 0, 0);
    return {((scores - lse).exp() * drawFactors(state)).matmul(values),
            lse.squeeze(-1), state};
  }

  /// The gradients, on the host.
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
      return tensor.unflatten(1, {groups, -1}).sum(2);
    };
    return {scoreGrad.matmul(keys) * scale,
            byGroup(scoreGrad.mT().matmul(queries) * scale),
            byGroup((weights * factors).mT().matmul(grad)),
            scoreGrad.masked_fill(future, NAN)};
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

/// As flash and cuDNN allocate the gradients of their operands.
std::tuple<Tensor, Tensor, Tensor> layOutAs(at::TensorList operands,
                                            at::TensorList grads) {
  Emulation emulation;
  auto store = [&](size_t index) {
    return at::empty_like(operands[index]).copy_(grads[index]);
  };
  return {store(0), store(1), store(2)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, c10::SymInt, c10::SymInt, Tensor,
           Tensor, Tensor>
runFlash(const Tensor &query, const Tensor &key, const Tensor &value,
         double dropout, bool causal, bool, Scale scale) {
  Problem problem(Flash, query, key, value, {}, causal, dropout, scale);
  auto [output, lse, state] = problem.runForward();
  state = state.view(at::kUInt64).to(query.device());
  return {at::empty_like(query).copy_(output),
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
  return layOutAs({query, key, value}, grads);
}

using Bound = std::optional<int64_t>;

/// The sequences of a call of the variable-length kernels.
struct Sequences {
  Sequences(const Tensor &query, const Tensor &key, const Tensor &queryOffsets,
            const Tensor &keyOffsets, int64_t mostQueries, int64_t mostKeys,
            Bound givenLeft, Bound givenRight)
      : offsets{queryOffsets.cpu(), keyOffsets.cpu()},
        left(givenLeft.value_or(-1)), right(givenRight.value_or(-1)) {
    std::array most{mostQueries, mostKeys}, all{query.size(0), key.size(0)};
    for (size_t side : {0, 1}) {
      const Tensor &own = offsets.at(side);
      TORCH_CHECK(query.dim() == 3 && own.scalar_type() == at::kInt &&
                      own.sizes() == offsets[0].sizes() &&
                      own[0].item<int>() == 0 &&
                      own[-1].item<int>() == all.at(side) &&
                      own.diff().max().item<int>() <= most.at(side),
                  "the offsets do not describe the sequences");
    }
    // As the real kernels read a window.
    left = left >= mostKeys ? -1 : left;
    right = right >= mostKeys ? -1 : right;
    if ((left < 0) != (right < 0))
      (left < 0 ? left : right) = mostKeys;
  }

  int64_t size() const { return offsets[0].numel() - 1; }

  /// One sequence of `[tokens, h, d]`, as `[1, h, n, d]`.
  Tensor cut(const Tensor &tensor, size_t side, int64_t number) const {
    const Tensor &own = offsets.at(side);
    return tensor.slice(0, own[number].item<int>(), own[number + 1].item<int>())
        .transpose(0, 1)
        .unsqueeze(0);
  }

  static Tensor join(const std::vector<Tensor> &sequences) {
    return at::cat(sequences, 2)[0].transpose(0, 1).contiguous();
  }

  Emulation emulation;
  std::array<Tensor, 2> offsets;
  int64_t left, right;
};

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>
runVarlen(const Tensor &query, const Tensor &key, const Tensor &value,
          const std::optional<Tensor> &queryOffsets,
          const std::optional<Tensor> &keyOffsets, int64_t mostQueries,
          int64_t mostKeys, double dropout, bool causal, bool, Scale scale,
          Bound left, Bound right) {
  Sequences all(query, key, queryOffsets.value_or(Tensor()),
                keyOffsets.value_or(Tensor()), mostQueries, mostKeys, left,
                right);
  Tensor state = at::empty({2}, at::kLong);
  if (dropout > 0)
    state.random_();
  std::vector<Tensor> outputs, sums;
  for (int64_t number = 0; number < all.size(); ++number) {
    Problem problem(Flash, all.cut(query, 0, number), all.cut(key, 1, number),
                    all.cut(value, 1, number), {}, causal, dropout, scale,
                    all.left, all.right);
    auto [output, lse, same] = problem.runForward(state + number);
    outputs.push_back(output);
    sums.push_back(lse);
  }
  return {Sequences::join(outputs).to(query.options()),
          at::cat(sums, 2)[0].to(query.device()),
          state.view(at::kUInt64).to(query.device()),
          {},
          {}};
}

std::tuple<Tensor, Tensor, Tensor>
runVarlenBackward(const Tensor &grad, const Tensor &query, const Tensor &key,
                  const Tensor &value, const Tensor &output, const Tensor &lse,
                  const Tensor &queryOffsets, const Tensor &keyOffsets,
                  int64_t mostQueries, int64_t mostKeys, double dropout,
                  bool causal, const Tensor &state, const Tensor &, Scale scale,
                  Bound left, Bound right) {
  Sequences all(query, key, queryOffsets, keyOffsets, mostQueries, mostKeys,
                left, right);
  TORCH_CHECK(lse.is_contiguous() &&
                  lse.sizes() ==
                      at::IntArrayRef({query.size(1), query.size(0)}),
              "the lse has the wrong shape");
  std::array<std::vector<Tensor>, 3> grads;
  for (int64_t number = 0; number < all.size(); ++number) {
    auto own =
        Problem(Flash, all.cut(query, 0, number), all.cut(key, 1, number),
                all.cut(value, 1, number), {}, causal, dropout, scale, all.left,
                all.right)
            .runBackward(all.cut(grad, 0, number), all.cut(output, 0, number),
                         all.cut(lse.t(), 0, number).contiguous(),
                         state.cpu().view(at::kLong) + number);
    for (size_t index = 0; index < 3; ++index)
      grads.at(index).push_back(own.at(index));
  }
  return layOutAs({query, key, value},
                  {Sequences::join(grads[0]), Sequences::join(grads[1]),
                   Sequences::join(grads[2])});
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
  Problem problem(Efficient, query, key, value, bias, causal, dropout, scale);
  auto grads = problem.runBackward(grad, output, lse, state);
  return {problem.packHeads(grads[0]), problem.packHeads(grads[1]),
          problem.packHeads(grads[2]),
          wanted[3] ? grads[3].to(problem.options) : Tensor()};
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
  TORCH_CHECK(output.strides() == at::IntArrayRef(at::infer_dense_strides(
                                      query.sizes(), query.strides())) &&
                  grad.strides() == output.strides(),
              "the output and its gradient must lie as the queries do");
  auto grads = Problem(Cudnn, query, key, value, {}, causal, 0, scale)
                   .runBackward(grad, output, lse.squeeze(3), {});
  return layOutAs({query, key, value}, grads);
}

/// A kernel of an op's `Signature` that passes its first arguments to `kernel`.
/// The others differ between releases of PyTorch.
template <auto kernel, typename Signature>
struct Leading;
template <auto kernel, typename Result, typename... Arguments>
struct Leading<kernel, Result(Arguments...)> {
  static Result call(Arguments... arguments) {
    using Traits = c10::guts::infer_function_traits_t<decltype(kernel)>;
    return [all = std::tie(arguments...)]<size_t... used>(
               std::index_sequence<used...>) {
      return kernel(std::get<used>(all)...);
    }(std::make_index_sequence<Traits::number_of_parameters>());
  }
};

} // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl(
      "_flash_attention_forward",
      Leading<runVarlen, decltype(at::native::_flash_attention_forward)>::call);
  library.impl("_flash_attention_backward",
               Leading<runVarlenBackward,
                       decltype(at::native::_flash_attention_backward)>::call);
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
