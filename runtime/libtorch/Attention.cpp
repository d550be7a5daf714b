// Reads and checks the operands of attention.

#include "runtime/libtorch/Attention.h"

#include "runtime/program/Error.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

namespace dsx {

uint64_t mixBits(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

Attention::Attention(const TensorTask &task) {
  const proto::Attention &action = task.instruction.attention();
  // The backward's operands come before those of the forward.
  size_t first = action.backward() ? 3 : 0;
  query = task.getInput(first);
  key = task.getInput(first + 1);
  value = task.getInput(first + 2);
  if (action.backward()) {
    grad = task.getInput(0);
    output = task.getInput(1);
    lse = task.getInput(2);
    std::array grads{&queryGrad, &keyGrad, &valueGrad, &maskGrad};
    for (size_t index = 0; index < task.outputs.size(); ++index)
      *grads.at(index) = task.getOutput(index);
  } else {
    output = task.getOutput(0);
    lse = task.getOutput(1);
  }
  if (task.inputs.size() == first + 5) {
    querySegments = task.getInput(first + 3);
    keySegments = task.getInput(first + 4);
  }
  checkShapes();
  if (task.inputs.size() == first + 4)
    mask = task.getInput(first + 3).expand(getScoreShape());

  scale = action.scale();
  dropout = action.dropout();
  softcap = action.softcap();
  dropoutKey = mixBits(mixBits(task.seed + 1) + action.stream());
  causal = action.causal();
  if (action.has_window_left())
    window.left = action.window_left();
  if (causal || action.has_window_right())
    window.right = action.window_right();
  blindAverages = action.blind_averages();
  someKeys = isBackward() && (action.some_keys() || !mask.defined());
  wide = query.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  if (action.origin().empty())
    return;
  auto at = [&](int index) { return task.sizes[action.origin(index)]; };
  firstSequence = at(0);
  firstHead = at(1);
  queryPositions = {at(2), at(3), at(4)};
  keyPositions = {at(5), at(6), at(7)};
}

uint64_t Attention::getPartKey() const {
  uint64_t bits = 0;
  for (int64_t start :
       {firstSequence, firstHead, queryPositions[0], keyPositions[0]})
    bits = mixBits(bits + start);
  return dropoutKey + bits;
}

void Attention::checkShapes() const {
  bool fits = query.dim() == 4 && key.dim() == 4 && value.dim() == 4 &&
              key.size(0) == query.size(0) && key.size(3) == query.size(3) &&
              (query.size(1) == 0 ||
               (key.size(1) > 0 && query.size(1) % key.size(1) == 0)) &&
              key.sizes().slice(0, 3) == value.sizes().slice(0, 3);
  if (fits) {
    std::array shape = getScoreShape();
    shape[3] = value.size(3);
    fits = output.sizes() == at::IntArrayRef(shape) &&
           lse.sizes() == query.sizes().slice(0, 3);
  }
  if (fits && isBackward())
    fits = grad.sizes() == output.sizes() &&
           queryGrad.sizes() == query.sizes() &&
           keyGrad.sizes() == key.sizes() && valueGrad.sizes() == value.sizes();
  auto describes = [&](const at::Tensor &segments, const at::Tensor &tokens) {
    return segments.dim() == 4 && segments.scalar_type() == at::kLong &&
           (segments.size(0) == 1 || segments.size(0) == tokens.size(0)) &&
           segments.size(1) == 1 && segments.size(2) == tokens.size(2) &&
           segments.size(3) >= 2 && segments.size(3) == querySegments.size(3);
  };
  if (fits && querySegments.defined())
    fits = describes(querySegments, query) && describes(keySegments, key);
  if (!fits)
    fail("the shapes of attention do not fit: query ", query.sizes(), ", key ",
         key.sizes(), ", value ", value.sizes());
}

std::optional<at::Tensor> Attention::makeBias(at::ScalarType type) const {
  if (!mask.defined())
    return std::nullopt;
  at::Tensor least = mask;
  for (int64_t dim = 0; dim < mask.dim(); ++dim)
    if (mask.stride(dim) == 0 && mask.size(dim) > 1)
      least = least.narrow(dim, 0, 1);
  if (mask.scalar_type() != at::kBool)
    return least.to(type).contiguous();
  return at::full(least.sizes(), kHidden, mask.options().dtype(type))
      .masked_fill_(least, 0);
}

BandedMask Attention::findBands() const {
  if (!querySegments.defined())
    return dsx::findBands(query.size(2), key.size(2), window);
  at::Tensor both =
      at::cat({querySegments.flatten(), keySegments.flatten()}).cpu();
  auto view = [&](const at::Tensor &segments, int64_t start) {
    return Segments{viewIntegers(both).data() + start, segments.size(0),
                    segments.size(2), segments.size(3)};
  };
  return dsx::findBands(view(querySegments, 0),
                        view(keySegments, querySegments.numel()), window);
}

void runWithEqualWidths(const Attention &attention,
                        const AttentionKernel &kernel) {
  int64_t width = std::max(attention.key.size(3), attention.value.size(3));
  auto isNarrow = [&](const at::Tensor &tensor) {
    return tensor.defined() && tensor.size(3) < width;
  };
  Attention padded = attention;
  std::vector read{&Attention::query, &Attention::key, &Attention::value,
                   &Attention::grad};
  std::vector written{&Attention::queryGrad, &Attention::keyGrad,
                      &Attention::valueGrad};
  (attention.isBackward() ? read : written).push_back(&Attention::output);
  for (auto member : read)
    if (at::Tensor &tensor = padded.*member; isNarrow(tensor))
      tensor = at::constant_pad_nd(tensor, {0, width - tensor.size(3)});
  std::erase_if(written,
                [&](auto member) { return !isNarrow(attention.*member); });
  for (auto member : written) {
    at::Tensor &tensor = padded.*member;
    tensor = at::empty({tensor.size(0), tensor.size(1), tensor.size(2), width},
                       tensor.options());
  }
  kernel(padded);
  for (auto member : written) {
    const at::Tensor &place = attention.*member;
    place.copy_((padded.*member).narrow(3, 0, place.size(3)));
  }
}

} // namespace dsx
