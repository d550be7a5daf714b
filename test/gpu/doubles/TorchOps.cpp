// PyTorch's ops on the device. Copies are jobs on the current stream; any other
// op copies its operands to the host, computes there, and copies back. What
// would make the host wait for a real GPU is counted.

#include "test/gpu/doubles/TorchDevice.h"

#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/native/GroupedMMUtils.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <span>

namespace dsx::doubles {
namespace {

thread_local int emulations = 0;

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor makeEmpty(c10::IntArrayRef sizes, std::optional<at::ScalarType> type,
                     std::optional<at::Layout>,
                     std::optional<c10::Device> device, std::optional<bool>,
                     std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &getDeviceAllocator(), kKeys,
                                   c10::dtype_or_default(type), format);
}

at::Tensor makeStrided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                       std::optional<at::ScalarType> type,
                       std::optional<at::Layout>,
                       std::optional<c10::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides,
                                           &getDeviceAllocator(), kKeys,
                                           c10::dtype_or_default(type));
}

/// Only for an op's own results, so the elements need not be kept.
const at::Tensor &resizeResult(const at::Tensor &self, c10::IntArrayRef sizes,
                               std::optional<at::MemoryFormat> format) {
  if (self.sizes() != sizes) {
    self.unsafeGetTensorImpl()->set_storage_keep_dtype(
        at::empty(sizes, self.options(), format).storage());
    self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  }
  return self; // NOLINT(bugprone-return-const-ref-from-parameter)
}

/// A tensor as a job gets at it. A device's memory is not kept alive.
std::function<at::Tensor(const Job &)> describe(const at::Tensor &tensor,
                                                bool writes) {
  if (tensor.is_cpu())
    return
        [kept = writes ? tensor.tensor_data() : tensor.clone().tensor_data()](
            const Job &) { return kept; };
  return [address = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()),
          sizes = tensor.sizes().vec(), strides = tensor.strides().vec(),
          type = tensor.scalar_type(), writes](const Job &job) {
    auto bytes = static_cast<int64_t>(at::detail::computeStorageNbytes(
        sizes, strides, c10::elementSize(type)));
    return at::from_blob(job.touch(address, bytes, writes), sizes, strides,
                         type);
  };
}

at::Tensor copyOnStream(const at::Tensor &from, const at::Tensor &to,
                        bool nonBlocking) {
  if (to.numel() == 0)
    return to;
  Stream &stream = getCurrentStream((to.is_cpu() ? from : to).device());
  stream.push("an op of PyTorch's",
              [source = describe(from, false),
               target = describe(to, true)](const Job &job) {
                c10::InferenceMode anyTensor;
                target(job).copy_(source(job));
              });
  const at::Tensor &host = to.is_cpu() ? to : from;
  if (emulations > 0 && to.is_cpu())
    block(stream.getMark());
  else if (emulations == 0 && host.is_cpu() && !(nonBlocking && isPinned(host)))
    synchronize(stream.getMark());
  return to;
}

at::Tensor copyResizing(const at::Tensor &from, const at::Tensor &to) {
  return copyOnStream(from, resizeResult(to, from.sizes(), std::nullopt),
                      false);
}

/// As on CUDA, only indices and scalars that are read may be on the host.
void checkDevices(const c10::FunctionSchema &schema,
                  const torch::jit::Stack &stack) {
  const std::vector<c10::Argument> &formals = schema.arguments();
  for (size_t index = 0; index < formals.size(); ++index) {
    const c10::IValue &value = torch::jit::peek(stack, index, formals.size());
    if (!value.isTensor() && !value.isTensorList())
      continue;
    for (const at::Tensor &tensor : value.isTensor()
                                        ? std::vector{value.toTensor()}
                                        : value.toTensorVector())
      TORCH_CHECK(!tensor.defined() || !tensor.is_cpu() ||
                      (tensor.dim() == 0 && !formals[index].alias_info()),
                  "Expected all tensors to be on the same device, but `",
                  formals[index].name(), "` of ", schema.name(),
                  " is on the CPU");
  }
}

void computeOnHost(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  checkDevices(op.schema(), *stack);
  bool sizesDependOnData = op.hasTag(at::Tag::dynamic_output_shape) &&
                           op.schema().name() != "aten::index";
  if (emulations == 0 &&
      (sizesDependOnData || op.hasTag(at::Tag::data_dependent_output)))
    countSynchronization();
  Emulation emulation;
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

/// The kernel for sm_90. What that need not write is not a number.
at::Tensor multiplyGroups(const at::Tensor &lhs, const at::Tensor &rhs,
                          const std::optional<at::Tensor> &ends,
                          const std::optional<at::Tensor> &bias,
                          std::optional<at::ScalarType> type) {
  at::native::_grouped_mm_validate_inputs(lhs, rhs, ends, bias, type);
  bool sumsGroups = rhs.dim() == 2;
  TORCH_CHECK(lhs.scalar_type() == at::kBFloat16 && lhs.dim() == 2 && ends &&
                  ends->numel() < 1024 && !ends->is_cpu(),
              "the grouped kernel does not take these operands");
  TORCH_CHECK(lhs.stride(sumsGroups ? 0 : 1) == 1 &&
                  (!sumsGroups || rhs.stride(1) == 1),
              "a group along a contiguous dimension must be aligned");
  Emulation emulation;
  at::Tensor left = lhs.cpu(), right = rhs.cpu(), bounds = ends->cpu();
  at::Tensor result = at::native::create_grouped_gemm_output_tensor(
                          left, right, bounds, at::kBFloat16)
                          .fill_(NAN);
  for (int64_t group = 0, start = 0; group < bounds.numel(); ++group) {
    int64_t end = bounds[group].item<int>();
    TORCH_CHECK(start <= end && end <= left.size(sumsGroups ? 1 : 0));
    if (!sumsGroups)
      result.slice(0, start, end)
          .copy_(left.slice(0, start, end).mm(right[group]));
    else if (start < end)
      result[group].copy_(
          left.slice(1, start, end).mm(right.slice(0, start, end)));
    start = end;
  }
  return result.to(lhs.device());
}

/// As cuBLAS, which adds in f32.
at::Tensor &addWideProduct(const at::Tensor &addend, const at::Tensor &lhs,
                           const at::Tensor &rhs, at::ScalarType type,
                           const at::Scalar &beta, const at::Scalar &alpha,
                           at::Tensor &output) {
  TORCH_CHECK(lhs.dim() == 2 && rhs.dim() == 2 && lhs.element_size() == 2 &&
                  lhs.scalar_type() == rhs.scalar_type() &&
                  type == at::kFloat && output.scalar_type() == type &&
                  addend.scalar_type() == type &&
                  output.sizes() == at::IntArrayRef({lhs.size(0), rhs.size(1)}),
              "a matmul cannot give this type or shape");
  Emulation emulation;
  return output.copy_(
      addend.cpu().addmm(lhs.cpu().to(type), rhs.cpu().to(type), beta, alpha));
}

at::Tensor &multiplyWide(const at::Tensor &lhs, const at::Tensor &rhs,
                         at::ScalarType type, at::Tensor &output) {
  return addWideProduct(output, lhs, rhs, type, 0, 1, output);
}

/// Casts the operands to autocast's type, or to f32.
template <bool Narrows>
void autocast(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  c10::impl::ExcludeDispatchKeyGuard once(
      c10::DispatchKey::AutocastPrivateUse1);
  at::ScalarType type =
      Narrows ? at::autocast::get_autocast_dtype(kDeviceType) : at::kFloat;
  for (c10::IValue &value :
       std::span(*stack).last(op.schema().arguments().size()))
    if (value.isTensor())
      value = at::autocast::cached_cast(type, value.toTensor(), kDeviceType);
  op.callBoxed(stack);
}

} // namespace

Emulation::Emulation() { ++emulations; }
Emulation::~Emulation() { --emulations; }

// NOLINTBEGIN(readability-identifier-naming)
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", makeEmpty);
  library.impl("empty_strided", makeStrided);
  library.impl("resize_", resizeResult);
  library.impl("_copy_from", copyOnStream);
  library.impl("_copy_from_and_resize", copyResizing);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("mm.dtype_out", multiplyWide);
  library.impl("addmm.dtype_out", addWideProduct);
  library.impl("_grouped_mm", multiplyGroups);
  // So that Module.to() keeps parameters tied, as it does for CUDA.
  library.impl("_has_compatible_shallow_copy_type",
               [](const at::Tensor &, const at::Tensor &) { return true; });
  // Their defaults for an unknown device only raise.
  for (const char *name : {"convolution", "convolution_backward"})
    library.impl(name,
                 torch::CppFunction::makeFromBoxedFunction<computeOnHost>());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<computeOnHost>());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  for (const char *name : {"linear", "matmul", "scaled_dot_product_attention"})
    library.impl(name,
                 torch::CppFunction::makeFromBoxedFunction<autocast<true>>());
  library.impl("mse_loss",
               torch::CppFunction::makeFromBoxedFunction<autocast<false>>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}
// NOLINTEND(readability-identifier-naming)

} // namespace dsx::doubles
