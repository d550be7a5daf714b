// Attention by its formula, a block of queries at a time to bound the
// temporaries.

#include "runtime/libtorch/Attention.h"

#include "runtime/libtorch/Parallel.h"
#include "runtime/program/MemoryUsage.h"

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

/// Some consecutive queries of one sequence.
struct Block {
  int64_t sequence;
  int64_t first;
  int64_t count;

  /// Its part of a tensor `[b, h, q, ...]`, which may broadcast.
  at::Tensor of(const at::Tensor &tensor) const {
    at::Tensor own = tensor[tensor.size(0) == 1 ? 0 : sequence];
    return own.size(1) == 1 ? own : own.narrow(1, first, count);
  }
};

class PlainAttention : Attention {
public:
  explicit PlainAttention(const Attention &attention)
      : Attention(attention), bias(makeBias(wide)) {}

  void run() {
    if (maskGrad.defined())
      maskSum = at::full(maskGrad.sizes(), 0, maskGrad.options().dtype(wide));
    for (int64_t sequence = 0; sequence < query.size(0); ++sequence) {
      keys = key[sequence].to(wide);
      values = value[sequence].to(wide);
      for (int64_t first = 0; first < query.size(2); first += kQueriesInBlock) {
        Block block{sequence, first,
                    std::min(kQueriesInBlock, query.size(2) - first)};
        isBackward() ? runBackward(block) : runForward(block);
      }
      if (!isBackward())
        continue;
      keyGrad[sequence].copy_(keySum.mul_(scale));
      valueGrad[sequence].copy_(valueSum);
    }
    if (maskGrad.defined())
      maskGrad.copy_(maskSum);
  }

private:
  /// A block as [g, rows, width]: the heads of a group become more rows.
  at::Tensor group(const at::Tensor &tensor, Block block) const {
    return block.of(tensor).to(wide).reshape({key.size(1), -1, tensor.size(3)});
  }

  /// Writes a grouped result to its block of an output.
  static void store(const at::Tensor &grouped, const at::Tensor &result,
                    Block block) {
    at::Tensor place = block.of(result);
    place.copy_(grouped.view(place.sizes()));
  }

  /// Sets `slope`, if it is given, to the derivative of the soft cap.
  at::Tensor computeScores(Block block, at::Tensor *slope = nullptr) const {
    double factor = softcap > 0 ? scale / softcap : scale;
    at::Tensor scores = group(query, block).mul(factor).bmm(keys.mT());
    if (softcap == 0)
      return scores;
    scores.tanh_();
    if (slope)
      *slope = scores.square().neg_().add_(1);
    return scores.mul_(softcap);
  }

  /// The grouped softmax of a block's scores. Sets `logSum` if it is given.
  at::Tensor computeWeights(const at::Tensor &scores, Block block,
                            at::Tensor *logSum = nullptr) const {
    if (isFlat) {
      if (logSum)
        *logSum = scores.select(-1, 0).clone().fill_(kHidden);
      return scores.fill_(1 / static_cast<double>(key.size(2)));
    }
    at::Tensor byHead = scores.view({query.size(1), block.count, -1});
    if (causal)
      byHead.add_(
          at::full({block.count, key.size(2)}, kHidden, scores.options())
              .triu_(1 + block.first));
    if (bias)
      byHead.add_(block.of(*bias));
    if (someKeys)
      return scores.sub_(group(lse.unsqueeze(3), block)).exp_();
    at::Tensor weights = scores.softmax(-1);
    if (!bias && !logSum)
      return weights;
    at::Tensor top = scores.amax(-1, /*keepdim=*/true);
    at::Tensor blind = top.eq(kHidden);
    if (logSum)
      *logSum = top.sub(weights.amax(-1, true).log_()).masked_fill_(blind, 0);
    if (!blind.is_cpu() || blind.any().item<bool>())
      weights.masked_fill_(blind, 0);
    return weights;
  }

  /// The factors that dropout puts on a block's weights. They follow from
  /// the seed, the stream and the position, so the backward draws the same.
  at::Tensor drawDropout(const at::Tensor &weights, Block block) const {
    at::Tensor factors = at::empty(weights.sizes(), at::kFloat);
    auto *data = factors.data_ptr<float>();
    int64_t length = key.size(2);
    auto threshold = static_cast<uint32_t>(dropout * 0xffffffffU);
    auto kept = static_cast<float>(dropout < 1 ? 1 / (1 - dropout) : 0);
    uint64_t base = mixBits(dropoutKey + firstSequence + block.sequence);
    int64_t queries = block.count;
    int64_t run = std::clamp<int64_t>(keyPositions.run, 0, length);
    runInParallel(factors.numel() / length, 256, [&](int64_t row, int64_t end) {
      for (; row < end; ++row) {
        uint64_t bits = mixBits(base + ((firstHead + row / queries) << 32) +
                                queryPositions[block.first + row % queries]);
        for (auto [from, to] :
             {std::pair<int64_t, int64_t>{0, run}, {run, length}})
          drawDropoutRow(data + row * length + from, keyPositions[from],
                         to - from, bits, threshold, kept);
      }
    });
    return factors.to(query.device());
  }

  void runForward(Block block) const {
    at::Tensor logSum;
    at::Tensor weights = computeWeights(computeScores(block), block, &logSum);
    if (dropout > 0)
      weights.mul_(drawDropout(weights, block));
    store(weights.bmm(values), output, block);
    store(logSum, lse, block);
  }

  void runBackward(Block block) {
    at::Tensor rows = group(grad, block), slope;
    at::Tensor weights = computeWeights(computeScores(block, &slope), block);
    at::Tensor weightGrad = rows.bmm(values.mT());
    at::Tensor dropped = weights;
    if (dropout > 0) {
      at::Tensor factors = drawDropout(weights, block);
      weightGrad.mul_(factors);
      dropped = factors.to(wide).mul_(weights);
    }
    at::Tensor scoreGrad =
        someKeys ? weightGrad.sub_(rows.mul(group(output, block)).sum(-1, true))
                       .mul_(weights)
                 : at::_softmax_backward_data(weightGrad, weights, -1, wide);
    if (slope.defined())
      scoreGrad.mul_(slope);
    store(scoreGrad.bmm(keys).mul_(scale), queryGrad, block);
    auto addTo = [&](at::Tensor &sum, const at::Tensor &term) {
      sum = block.first == 0 ? term : sum.add_(term);
    };
    addTo(keySum, scoreGrad.mT().bmm(group(query, block)));
    addTo(valueSum, dropped.mT().bmm(rows));
    if (maskGrad.defined()) {
      at::Tensor part = block.of(maskSum);
      part.add_(scoreGrad.view({query.size(1), block.count, -1})
                    .sum_to_size(part.sizes()));
    }
  }

  std::optional<at::Tensor> bias;
  at::Tensor maskSum;
  /// Those of the sequence at hand.
  at::Tensor keys, values, keySum, valueSum;
};

} // namespace

void runPlainAttention(const Attention &attention) {
  PlainAttention(attention).run();
}

} // namespace dsx
