// Attention: libtorch's flash kernels where they apply, and otherwise plain
// matrix products. Both go part by part, which bounds their temporaries.

#include "runtime/cpu/Actions.h"
#include "runtime/cpu/HostCode.h"
#include "runtime/cpu/Tensors.h"
#include "runtime/cpu/Widening.h"
#include "runtime/program/Error.h"

#include <ATen/Parallel.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/_softmax_backward_data.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include <limits>

namespace dsx {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();
/// Enough for a call into libtorch to cost little beside its work.
constexpr int64_t kPartElements = 1 << 15;

uint64_t mix(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

/// Fills a row with 0 for dropped elements and `kept` for the others. The hash
/// is of 32 bits so that the loop vectorises.
#ifdef __x86_64__
__attribute__((target_clones("avx2", "default")))
#endif
void drawDropoutRow(float *row, int64_t length, uint64_t key,
                    uint32_t threshold, float kept) {
  for (int64_t column = 0; column < length; ++column) {
    uint32_t bits = static_cast<uint32_t>(column) + static_cast<uint32_t>(key);
    bits = (bits ^ (bits >> 16)) * 0x21f0aaadU;
    bits ^= static_cast<uint32_t>(key >> 32);
    bits = (bits ^ (bits >> 15)) * 0x735a2d97U;
    row[column] = (bits ^ (bits >> 15)) < threshold ? 0.0F : kept;
  }
}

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
    at::Tensor part = of(tensor).to(getProductType(tensor.scalar_type()));
    bool dense = part.stride(3) == 1 && part.stride(2) >= part.size(3);
    return dense ? part : part.clone(at::MemoryFormat::Contiguous);
  }
};

/// The mask as a contiguous addend, with broadcast dimensions of size 1.
at::Tensor toBias(at::Tensor mask, at::ScalarType type) {
  for (int64_t dim = 0; dim < mask.dim(); ++dim)
    if (mask.stride(dim) == 0 && mask.size(dim) > 1)
      mask = mask.narrow(dim, 0, 1);
  if (mask.scalar_type() != at::kBool)
    return mask.to(type).contiguous();
  return at::full(mask.sizes(), kHidden, type).masked_fill_(mask, 0);
}

class Attention {
public:
  explicit Attention(const Task &task)
      : task(task), action(task.instruction.attention()),
        operands(task.inputs.subspan(action.backward() ? 3 : 0)),
        query(toTensor(operands[0])), key(toTensor(operands[1])),
        value(toTensor(operands[2])),
        wide(query.scalar_type() == at::kDouble ? at::kDouble : at::kFloat) {}

  void run() {
    checkShapes();
    if (query.numel() == 0 || key.numel() == 0 || value.numel() == 0) {
      for (const Operand &output : task.outputs)
        toTensor(output).zero_();
      return;
    }
    if (operands.size() == 4) {
      at::Tensor mask = toTensor(operands[3]);
      bias = toBias(mask.expand(getScoreShape()), wide);
    }
    bool flash = action.dropout() == 0 && task.outputs.size() < 4 &&
                 value.size(3) == query.size(3);
    if (action.backward())
      flash ? runFlashBackward() : runPlainBackward();
    else
      flash ? runFlashForward() : runPlainForward();
  }

private:
  std::array<int64_t, 4> getScoreShape() const {
    return {query.size(0), query.size(1), query.size(2), key.size(2)};
  }

  void checkShapes() const {
    auto hasShape = [](const Operand &operand, at::IntArrayRef shape) {
      return shape == at::IntArrayRef(operand.view->sizes);
    };
    bool fits = query.dim() == 4 && key.dim() == 4 && value.dim() == 4 &&
                key.size(0) == query.size(0) && key.size(3) == query.size(3) &&
                key.size(1) > 0 && query.size(1) % key.size(1) == 0 &&
                key.sizes().slice(0, 3) == value.sizes().slice(0, 3);
    if (fits) {
      std::array shape = getScoreShape();
      shape[3] = value.size(3);
      auto results = action.backward() ? task.inputs.subspan(1) : task.outputs;
      fits = hasShape(results[0], shape) &&
             hasShape(results[1], query.sizes().slice(0, 3)) &&
             (!action.backward() || hasShape(task.inputs[0], shape));
    }
    if (!fits)
      fail("the shapes of attention do not fit: query ", query.sizes(),
           ", key ", key.sizes(), ", value ", value.sizes());
  }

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

  void runFlashForward() const {
    for (const Part &part : cutParts()) {
      auto [output, lse] = at::_scaled_dot_product_flash_attention_for_cpu(
          part.read(query), part.read(key), part.read(value), 0,
          action.causal(), getBias(part), action.scale());
      part.of(toTensor(task.outputs[0])).copy_(output);
      part.of(toTensor(task.outputs[1])).copy_(lse);
    }
  }

  void runFlashBackward() const {
    for (const Part &part : cutParts()) {
      auto [queryGrad, keyGrad, valueGrad] =
          at::_scaled_dot_product_flash_attention_for_cpu_backward(
              part.read(toTensor(task.inputs[0])), part.read(query),
              part.read(key), part.read(value),
              part.read(toTensor(task.inputs[1])),
              part.of(toTensor(task.inputs[2])), 0, action.causal(),
              getBias(part), action.scale());
      part.of(toTensor(task.outputs[0])).copy_(queryGrad);
      part.of(toTensor(task.outputs[1])).copy_(keyGrad);
      part.of(toTensor(task.outputs[2])).copy_(valueGrad);
    }
  }

  /// One sequence as [g, rows, width]: the heads of a group become more rows.
  at::Tensor group(const at::Tensor &tensor, int64_t sequence) const {
    return tensor[sequence].to(wide).reshape({key.size(1), -1, tensor.size(3)});
  }

  /// Writes a grouped result to its sequence of an output.
  void store(const at::Tensor &grouped, size_t output, int64_t sequence) const {
    at::Tensor place = toTensor(task.outputs[output])[sequence];
    place.copy_(grouped.view(place.sizes()));
  }

  /// The grouped softmax of one sequence's scores. Sets `lse` if it is given.
  at::Tensor computeWeights(int64_t sequence, at::Tensor *lse = nullptr) {
    at::Tensor scores = group(query, sequence)
                            .mul(action.scale())
                            .bmm(group(key, sequence).mT());
    at::Tensor byHead = scores.view({query.size(1), query.size(2), -1});
    if (action.causal() && !future.defined())
      future = at::full({query.size(2), key.size(2)}, kHidden, wide).triu_(1);
    if (action.causal())
      byHead.add_(future);
    if (bias)
      byHead.add_((*bias)[bias->size(0) == 1 ? 0 : sequence]);
    at::Tensor weights = scores.softmax(-1);
    if (!bias && !lse)
      return weights;
    at::Tensor top = scores.amax(-1, /*keepdim=*/true);
    at::Tensor blind = top.eq(kHidden);
    if (lse)
      *lse = top.sub(weights.amax(-1, true).log_()).masked_fill_(blind, 0);
    if (blind.any().item<bool>())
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
    uint64_t base = mix(mix(mix(task.seed + 1) + action.stream()) + sequence);
    runInParallel(factors.numel() / length, 256, [&](int64_t row, int64_t end) {
      for (; row < end; ++row)
        drawDropoutRow(data + row * length, length, mix(base + row), threshold,
                       kept);
    });
    return factors;
  }

  void runPlainForward() {
    for (int64_t sequence = 0; sequence < query.size(0); ++sequence) {
      at::Tensor lse;
      at::Tensor weights = computeWeights(sequence, &lse);
      if (action.dropout() > 0)
        weights.mul_(drawDropout(weights, sequence));
      store(weights.bmm(group(value, sequence)), 0, sequence);
      store(lse, 1, sequence);
    }
  }

  void runPlainBackward() {
    at::Tensor grads = toTensor(task.inputs[0]);
    at::Tensor maskGrad;
    if (task.outputs.size() == 4)
      maskGrad = at::full(task.outputs[3].view->sizes, 0, wide);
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
          at::_softmax_backward_data(weightGrad, weights, -1, wide);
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
      toTensor(task.outputs[3]).copy_(maskGrad);
  }

  const Task &task;
  const proto::Attention &action;
  /// The operands of the forward.
  std::span<const Operand> operands;
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  /// The element type that the plain path computes in.
  at::ScalarType wide;
  std::optional<at::Tensor> bias;
  /// The causal mask as an addend, made at first need.
  at::Tensor future;
};

} // namespace

void runAttention(const Task &task) { Attention(task).run(); }

} // namespace dsx
