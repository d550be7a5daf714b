// Reads and checks the operands of attention.

#include "runtime/libtorch/Attention.h"

#include "runtime/program/Error.h"

#include <ATen/ops/full.h>

namespace dsx {

uint64_t mixBits(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

Attention::Attention(const TensorTask &task)
    : task(task), action(task.instruction.attention()) {
  // The backward's operands come before those of the forward.
  size_t first = action.backward() ? 3 : 0;
  query = task.getInput(first);
  key = task.getInput(first + 1);
  value = task.getInput(first + 2);
  wide = query.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  checkShapes();
  if (task.inputs.size() > first + 3)
    mask = task.getInput(first + 3).expand(getScoreShape());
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
  return getDropoutKey() + bits;
}

void Attention::checkShapes() const {
  auto hasShape = [](const Operand &operand, at::IntArrayRef shape) {
    return shape == at::IntArrayRef(operand.view->sizes);
  };
  bool fits = query.dim() == 4 && key.dim() == 4 && value.dim() == 4 &&
              key.size(0) == query.size(0) && key.size(3) == query.size(3) &&
              (query.size(1) == 0 ||
               (key.size(1) > 0 && query.size(1) % key.size(1) == 0)) &&
              key.sizes().slice(0, 3) == value.sizes().slice(0, 3);
  if (fits) {
    std::array shape = getScoreShape();
    shape[3] = value.size(3);
    auto results = action.backward() ? task.inputs.subspan(1) : task.outputs;
    fits = hasShape(results[0], shape) &&
           hasShape(results[1], query.sizes().slice(0, 3)) &&
           (!action.backward() || hasShape(task.inputs[0], shape));
  }
  if (fits && action.backward())
    fits = hasShape(task.outputs[0], query.sizes()) &&
           hasShape(task.outputs[1], key.sizes()) &&
           hasShape(task.outputs[2], value.sizes());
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

} // namespace dsx
