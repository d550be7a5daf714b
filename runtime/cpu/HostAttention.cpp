// Calls libtorch's flash kernels part by part, which bounds their temporaries.

#include "runtime/cpu/HostActions.h"

#include <ATen/Parallel.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>

namespace dsx {
namespace {

/// Enough for a call into libtorch to cost little beside its work.
constexpr int64_t kPartElements = 1 << 15;

/// The stretch from `begin` to `end` of a dimension that has `count` steps.
struct Stretch {
  int64_t begin;
  int64_t end;
  int64_t count;

  /// A dimension of size 1 is broadcast, and stays.
  at::Tensor of(const at::Tensor &tensor, int64_t dim) const {
    if (tensor.size(dim) == 1 || end - begin >= count)
      return tensor;
    int64_t step = tensor.size(dim) / count;
    return tensor.slice(dim, begin * step, end * step);
  }
};

/// Some sequences, and some groups of heads that share their keys.
struct Part {
  Stretch sequences;
  Stretch groups;

  at::Tensor of(const at::Tensor &tensor) const {
    return groups.of(sequences.of(tensor, 0), 1);
  }

  /// The flash kernels take rows to be contiguous and apart from each other.
  at::Tensor read(const at::Tensor &tensor) const {
    at::Tensor part = of(tensor).to(getMatmulType(tensor.scalar_type()));
    bool dense = part.stride(3) == 1 && part.stride(2) >= part.size(3);
    return dense ? part : part.clone(at::MemoryFormat::Contiguous);
  }
};

class FlashAttention : Attention {
public:
  explicit FlashAttention(const Attention &attention)
      : Attention(attention), bias(makeBias(wide)) {}

  void run() const { isBackward() ? runBackward() : runForward(); }

private:
  /// Cuts the work into as many parts as keep all threads busy. The flash
  /// kernels allocate their results, and small ones are copied out of the cache
  /// and leave no large holes in the heap.
  std::vector<Part> cutParts() const {
    int64_t sequences = query.size(0), groups = key.size(1);
    int64_t groupElements =
        std::max(query.numel(), key.numel()) / (sequences * groups);
    int64_t wanted = std::max(kPartElements / groupElements,
                              int64_t{8} * (at::get_num_threads() - 1) + 1);
    int64_t groupStep = std::min(wanted, groups);
    int64_t sequenceStep = wanted / groupStep;
    std::vector<Part> parts;
    for (int64_t sequence = 0; sequence < sequences; sequence += sequenceStep)
      for (int64_t first = 0; first < groups; first += groupStep)
        parts.push_back({{sequence, sequence + sequenceStep, sequences},
                         {first, first + groupStep, groups}});
    return parts;
  }

  std::optional<at::Tensor> getBias(const Part &part) const {
    return bias ? std::optional(part.of(*bias)) : std::nullopt;
  }

  void runForward() const {
    for (const Part &part : cutParts()) {
      auto [result, logSum] = at::_scaled_dot_product_flash_attention_for_cpu(
          part.read(query), part.read(key), part.read(value), 0, causal,
          getBias(part), scale);
      part.of(output).copy_(result);
      part.of(lse).copy_(logSum);
    }
  }

  void runBackward() const {
    for (const Part &part : cutParts()) {
      auto grads = at::_scaled_dot_product_flash_attention_for_cpu_backward(
          part.read(grad), part.read(query), part.read(key), part.read(value),
          part.read(output), part.of(lse), 0, causal, getBias(part), scale);
      part.of(queryGrad).copy_(get<0>(grads));
      part.of(keyGrad).copy_(get<1>(grads));
      part.of(valueGrad).copy_(get<2>(grads));
    }
  }

  std::optional<at::Tensor> bias;
};

} // namespace

void runHostAttention(const Attention &attention) {
  if (attention.dropout > 0 || attention.maskGrad.defined() ||
      !attention.isStandard())
    return runPlainAttention(attention);
  runWithEqualWidths(attention,
                     [](const Attention &even) { FlashAttention(even).run(); });
}

} // namespace dsx
