// Implements the conversions to and from libtorch's tensors.

#include "runtime/libtorch/Tensors.h"

#include "runtime/libtorch/InPlace.h"
#include "runtime/program/Error.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <array>

namespace dsx {

/// In the order of proto::ElementType.
constexpr std::array kScalarTypes{
    at::kFloat,         at::kDouble,     at::kHalf,         at::kBFloat16,
    at::kBool,          at::kByte,       at::kChar,         at::kShort,
    at::kInt,           at::kLong,       at::kComplexFloat, at::kComplexDouble,
    at::kFloat8_e4m3fn, at::kFloat8_e5m2};
static_assert(kScalarTypes.size() == proto::ElementType_ARRAYSIZE);

at::ScalarType toScalarType(proto::ElementType type) {
  return kScalarTypes.at(type);
}

at::Tensor viewOperand(const Operand &operand, c10::Device device) {
  const PlannedView &view = *operand.view;
  return at::for_blob(operand.data, view.sizes)
      .strides(view.strides)
      .options(at::device(device).dtype(toScalarType(view.type)))
      .target_device(device)
      .make_tensor();
}

at::Tensor viewBytes(const std::byte *data, int64_t bytes, c10::Device device) {
  PlannedView view{0, proto::U8, 0, bytes, bytes, {bytes}, {1}};
  return viewOperand({const_cast<std::byte *>(data), &view}, device);
}

BoundTensor bindTensor(const at::Tensor &tensor, c10::Device device) {
  const auto *type = std::ranges::find(kScalarTypes, tensor.scalar_type());
  if (type == kScalarTypes.end())
    fail("tensors of ", tensor.scalar_type(), " are not supported");
  if (tensor.device() != device || tensor.layout() != at::kStrided ||
      tensor.unsafeGetTensorImpl()->is_python_dispatch())
    fail("expected a plain tensor on ", device, "; got ", tensor.toString(),
         " on ", tensor.device(), " or a subclass of it");
  if (!tensor.is_contiguous() || tensor.is_conj() || tensor.is_neg())
    fail("expected a contiguous tensor; got shape ", tensor.sizes(),
         " with strides ", tensor.strides());
  return {static_cast<std::byte *>(tensor.data_ptr()),
          static_cast<proto::ElementType>(type - kScalarTypes.begin()),
          tensor.numel()};
}

at::Tensor TensorTask::getInput(size_t index) const {
  return viewOperand(inputs[index], device);
}

at::Tensor TensorTask::getOutput(size_t index) const {
  return viewOperand(outputs[index], device);
}

void TensorTask::store(size_t output, const at::Tensor &result) const {
  at::Tensor place = getOutput(output);
  if (!result.defined())
    fail("the result is None, but ", place.sizes(), " was planned");
  if (result.sizes() != place.sizes() ||
      result.scalar_type() != place.scalar_type())
    fail("the result is ", result.scalar_type(), result.sizes(), ", but ",
         place.scalar_type(), place.sizes(), " was planned");
  storeResult(place, result);
}

std::span<const int64_t> viewIntegers(const at::Tensor &tensor) {
  // Clang names PyTorch 2.11's const_data_ptr<T> otherwise than GCC has.
  return {tensor.data_ptr<int64_t>(), static_cast<size_t>(tensor.numel())};
}

at::Tensor upload(std::span<const int64_t> numbers, const at::Tensor &like) {
  at::Tensor here =
      at::tensor(at::IntArrayRef(numbers.data(), numbers.size()), at::kLong);
  return like.is_cpu()
             ? here
             : here.pin_memory().to(like.device(), /*non_blocking=*/true);
}

} // namespace dsx
