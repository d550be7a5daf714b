// Attention by its formula, a sequence at a time to bound the temporaries.

#include "runtime/libtorch/Attention.h"

#include "runtime/libtorch/Parallel.h"

#include <ATen/ops/_softmax_backward_data.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

namespace dsx {
namespace {

/// Fills a row with 0 for dropped elements and `kept` for the others. The hash
/// is of 32 bits so that the loop vectorises.
#ifdef __x86_64__
__attribute__((target_clones("avx2", "default")))
#endif
void drawDropoutRow(float *row, int64_t first, int64_t length, uint64_t key,
                    uint32_t threshold, float kept) {
  for (int64_t column = 0; column < length; ++column) {
    uint32_t bits =
        static_cast<uint32_t>(first + column) + static_cast<uint32_t>(key);
    bits = (bits ^ (bits >> 16)) * 0x21f0aaadU;
    bits ^= static_cast<uint32_t>(key >> 32);
    bits = (bits ^ (bits >> 15)) * 0x735a2d97U;
    row[column] = (bits ^ (bits >> 15)) < threshold ? 0.0F : kept;
  }
}

class PlainAttention : Attention {
public:
  explicit PlainAttention(const Attention &attention)
      : Attention(attention), bias(makeBias(wide)) {}

  void run() { action.backward() ? runBackward() : runForward(); }

private:
  /// One sequence as [g, rows, width]: the heads of a group become more rows.
  at::Tensor group(const at::Tensor &tensor, int64_t sequence) const {
    return tensor[sequence].to(wide).reshape({key.size(1), -1, tensor.size(3)});
  }

  /// Writes a grouped result to its sequence of an output.
  void store(const at::Tensor &grouped, size_t output, int64_t sequence) const {
    at::Tensor place = task.getOutput(output)[sequence];
    place.copy_(grouped.view(place.sizes()));
  }

  /// The grouped softmax of one sequence's scores. Sets `lse` if it is given.
  at::Tensor computeWeights(int64_t sequence, at::Tensor *lse = nullptr) {
    at::Tensor scores = group(query, sequence)
                            .mul(action.scale())
                            .bmm(group(key, sequence).mT());
    at::Tensor byHead = scores.view({query.size(1), query.size(2), -1});
    if (action.causal() && !future.defined())
      future = at::full({query.size(2), key.size(2)}, kHidden, scores.options())
                   .triu_(1);
    if (action.causal())
      byHead.add_(future);
    if (bias)
      byHead.add_((*bias)[bias->size(0) == 1 ? 0 : sequence]);
    if (action.some_keys())
      return scores.sub_(group(task.getInput(2).unsqueeze(3), sequence)).exp_();
    at::Tensor weights = scores.softmax(-1);
    if (!bias && !lse)
      return weights;
    at::Tensor top = scores.amax(-1, /*keepdim=*/true);
    at::Tensor blind = top.eq(kHidden);
    if (lse)
      *lse = top.sub(weights.amax(-1, true).log_()).masked_fill_(blind, 0);
    if (!blind.is_cpu() || blind.any().item<bool>())
      weights.masked_fill_(blind, 0);
    return weights;
  }

  /// The factors that dropout puts on one sequence's weights. They follow from
  /// the seed, the stream and the position, so the backward draws the same.
  at::Tensor drawDropout(const at::Tensor &weights, int64_t sequence) const {
    at::Tensor factors = at::empty(weights.sizes(), at::kFloat);
    auto *data = factors.data_ptr<float>();
    int64_t length = key.size(2);
    double chance = action.dropout();
    auto threshold = static_cast<uint32_t>(chance * 0xffffffffU);
    auto kept = static_cast<float>(chance < 1 ? 1 / (1 - chance) : 0);
    uint64_t base = mixBits(getDropoutKey() + firstSequence + sequence);
    int64_t queries = query.size(2);
    int64_t run = std::clamp<int64_t>(keyPositions.run, 0, length);
    runInParallel(factors.numel() / length, 256, [&](int64_t row, int64_t end) {
      for (; row < end; ++row) {
        uint64_t bits = mixBits(base + ((firstHead + row / queries) << 32) +
                                queryPositions[row % queries]);
        for (auto [from, to] :
             {std::pair<int64_t, int64_t>{0, run}, {run, length}})
          drawDropoutRow(data + row * length + from, keyPositions[from],
                         to - from, bits, threshold, kept);
      }
    });
    return factors.to(task.device);
  }

  void runForward() {
    for (int64_t sequence = 0; sequence < query.size(0); ++sequence) {
      at::Tensor lse;
      at::Tensor weights = computeWeights(sequence, &lse);
      if (action.dropout() > 0)
        weights.mul_(drawDropout(weights, sequence));
      store(weights.bmm(group(value, sequence)), 0, sequence);
      store(lse, 1, sequence);
    }
  }

  void runBackward() {
    at::Tensor grads = task.getInput(0);
    at::Tensor maskGrad;
    if (task.outputs.size() == 4)
      maskGrad = at::full(task.outputs[3].view->sizes, 0,
                          at::device(task.device).dtype(wide));
    for (int64_t sequence = 0; sequence < query.size(0); ++sequence) {
      at::Tensor grad = group(grads, sequence);
      at::Tensor weights = computeWeights(sequence);
      at::Tensor weightGrad = grad.bmm(group(value, sequence).mT());
      at::Tensor dropped = weights;
      if (action.dropout() > 0) {
        at::Tensor factors = drawDropout(weights, sequence);
        weightGrad.mul_(factors);
        dropped = factors.to(wide).mul_(weights);
      }
      at::Tensor scoreGrad =
          action.some_keys()
              ? weightGrad
                    .sub_(grad.mul(group(task.getInput(1), sequence))
                              .sum(-1, true))
                    .mul_(weights)
              : at::_softmax_backward_data(weightGrad, weights, -1, wide);
      store(scoreGrad.bmm(group(key, sequence)).mul_(action.scale()), 0,
            sequence);
      store(scoreGrad.mT().bmm(group(query, sequence)).mul_(action.scale()), 1,
            sequence);
      store(dropped.mT().bmm(grad), 2, sequence);
      if (maskGrad.defined()) {
        at::Tensor part = maskGrad[maskGrad.size(0) == 1 ? 0 : sequence];
        part.add_(scoreGrad.view({query.size(1), query.size(2), -1})
                      .sum_to_size(part.sizes()));
      }
    }
    if (maskGrad.defined())
      task.getOutput(3).copy_(maskGrad);
  }

  std::optional<at::Tensor> bias;
  /// The causal mask as an addend, made at first need.
  at::Tensor future;
};

} // namespace

void runPlainAttention(const Attention &attention) {
  PlainAttention(attention).run();
}

} // namespace dsx
