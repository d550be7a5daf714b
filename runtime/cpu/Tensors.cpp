// Implements the conversions to and from libtorch's tensors.

#include "runtime/cpu/Tensors.h"

#include "runtime/program/Error.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <array>

namespace dsx {

/// In the order of proto::ElementType.
constexpr std::array kScalarTypes{
    at::kFloat, at::kDouble, at::kHalf,         at::kBFloat16,
    at::kBool,  at::kByte,   at::kChar,         at::kShort,
    at::kInt,   at::kLong,   at::kComplexFloat, at::kComplexDouble};
static_assert(kScalarTypes.size() == proto::ElementType_ARRAYSIZE);

at::ScalarType toScalarType(proto::ElementType type) {
  return kScalarTypes.at(type);
}

at::Tensor toTensor(const Operand &operand) {
  const PlannedView &view = *operand.view;
  return at::for_blob(operand.data, view.sizes)
      .strides(view.strides)
      .options(toScalarType(view.type))
      .target_device(at::kCPU)
      .make_tensor();
}

BoundTensor bindTensor(const at::Tensor &tensor) {
  const auto *type = std::ranges::find(kScalarTypes, tensor.scalar_type());
  if (type == kScalarTypes.end())
    fail("tensors of ", tensor.scalar_type(), " are not supported");
  if (!tensor.is_cpu() || tensor.layout() != at::kStrided ||
      tensor.unsafeGetTensorImpl()->is_python_dispatch())
    fail("expected a plain tensor on the CPU; got ", tensor.toString(), " on ",
         tensor.device(), " or a subclass of it");
  if (!tensor.is_contiguous() || tensor.is_conj() || tensor.is_neg())
    fail("expected a contiguous tensor; got shape ", tensor.sizes(),
         " with strides ", tensor.strides());
  return {static_cast<std::byte *>(tensor.data_ptr()),
          static_cast<proto::ElementType>(type - kScalarTypes.begin()),
          tensor.numel()};
}

void storeResult(const at::Tensor &result, const Operand &output) {
  at::Tensor place = toTensor(output);
  if (!result.defined())
    fail("the result is None, but ", place.sizes(), " was planned");
  if (result.sizes() != place.sizes() ||
      result.scalar_type() != place.scalar_type())
    fail("the result is ", result.scalar_type(), result.sizes(), ", but ",
         place.scalar_type(), place.sizes(), " was planned");
  place.copy_(result);
}

} // namespace dsx
