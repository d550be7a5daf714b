// The arithmetic of strides, on symbolic sizes.

#include "codegen/Strided.h"

using namespace mlir;

namespace dsx {

Shape denseStrides(ArrayRef<Size> shape) {
  Shape strides(shape.size());
  Size stride = 1;
  for (size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = shape[dim] == 1 ? Size(0) : stride;
    stride = stride * shape[dim];
  }
  return strides;
}

Strided Strided::dense(size_t buffer, TensorType type) {
  return {buffer, type.getElementType(), 0, Shape(type.getShape()),
          denseStrides(type.getShape())};
}

TensorType Strided::getType() const {
  return TensorType::get(element.getContext(), element, sizes, {});
}

bool Strided::isDense() const { return strides == denseStrides(sizes); }

Strided Strided::broadcast(ArrayRef<Size> shape) const {
  Strided result = *this;
  result.sizes.assign(shape);
  result.strides.insert(result.strides.begin(), shape.size() - sizes.size(), 0);
  return result;
}

Strided Strided::transpose(ArrayRef<int64_t> permutation) const {
  Strided result = *this;
  for (auto [to, from] : llvm::enumerate(permutation)) {
    result.sizes[to] = sizes[from];
    result.strides[to] = strides[from];
  }
  return result;
}

Strided Strided::slice(size_t dim, Size start, Size length) const {
  Strided result = *this;
  result.offset = offset + start * strides[dim] * getType().getElementBytes();
  result.sizes[dim] = length;
  if (length == 1)
    result.strides[dim] = 0;
  return result;
}

std::optional<Strided> Strided::reshape(ArrayRef<Size> shape) const {
  Strided result{buffer, element, offset, Shape(shape), denseStrides(shape)};
  if (isDense())
    return result;
  // Runs of dimensions that one stride steps through, innermost first. Each new
  // dimension must fall within a run.
  SmallVector<std::pair<Size, Size>> runs;
  for (auto [size, stride] : llvm::reverse(llvm::zip(sizes, strides))) {
    if (size == 1)
      continue;
    if (!runs.empty() && stride == runs.back().first * runs.back().second)
      runs.back().first = runs.back().first * size;
    else
      runs.emplace_back(size, stride);
  }
  auto *run = runs.begin();
  Size taken = 1;
  for (size_t dim = shape.size(); dim-- > 0;) {
    if (shape[dim] == 1)
      continue;
    if (run == runs.end())
      return std::nullopt;
    result.strides[dim] = run->second * taken;
    taken = taken * shape[dim];
    if (taken == run->first) {
      ++run;
      taken = 1;
    }
  }
  return run == runs.end() ? std::optional(result) : std::nullopt;
}

std::optional<Strided> Strided::reinterpret(TensorType type) const {
  Strided result = *this;
  result.element = type.getElementType();
  int64_t before = getType().getElementBytes(), after = type.getElementBytes();
  if (before == after)
    return result;
  if ((sizes.back() != 1 && strides.back() != 1) ||
      !divideExactly(offset, after))
    return std::nullopt;
  result.sizes.assign(type.getShape());
  result.strides.back() = result.sizes.back() == 1 ? 0 : 1;
  for (Size &stride : llvm::drop_end(result.strides)) {
    std::optional<Size> scaled = divideExactly(stride * before, after);
    if (!scaled)
      return std::nullopt;
    stride = *scaled;
  }
  return result;
}

Strided Strided::member(Size start, TensorType type) const {
  Strided result = dense(buffer, type);
  result.offset = offset + start * type.getElementBytes();
  return result;
}

} // namespace dsx
