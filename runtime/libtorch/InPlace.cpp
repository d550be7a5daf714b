// libtorch's attention, scaled matmul and grouped matmul have no out= forms
// that spare a copy. But they allocate through the dispatcher, where a key that
// is set for the thread sees them do it. A guess that fails costs a copy.

#include "runtime/libtorch/InPlace.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include <algorithm>

namespace dsx {
namespace {

/// libtorch sets it aside for code that takes over the making of tensors.
constexpr c10::DispatchKey kKey = c10::DispatchKey::DeferredInit;
/// What the kernels ask of their operands too.
constexpr uintptr_t kAlignment = 16;

/// The places that are yet to be given out.
thread_local std::vector<at::Tensor> offers;

/// The strides and sizes that tell where elements are, in the order of memory.
std::vector<std::pair<int64_t, int64_t>> listSteps(at::IntArrayRef sizes,
                                                   at::IntArrayRef strides) {
  std::vector<std::pair<int64_t, int64_t>> steps;
  for (size_t dim = 0; dim < sizes.size(); ++dim)
    if (sizes[dim] != 1)
      steps.emplace_back(strides[dim], sizes[dim]);
  std::ranges::sort(steps);
  return steps;
}

at::Tensor takeOffer(at::IntArrayRef sizes, at::IntArrayRef strides,
                     std::optional<at::ScalarType> type,
                     std::optional<at::Device> device) {
  auto found = std::ranges::find_if(offers, [&](const at::Tensor &place) {
    return type == place.scalar_type() &&
           device.value_or(at::kCPU).type() == place.device().type() &&
           listSteps(sizes, strides) ==
               listSteps(place.sizes(), place.strides());
  });
  if (found == offers.end())
    return {};
  // A fresh tensor has no offset, and kernels take views that rely on that.
  at::Tensor lent = at::for_blob(found->data_ptr(), sizes)
                        .strides(strides)
                        .options(found->options())
                        .target_device(found->device())
                        .make_tensor();
  offers.erase(found);
  return lent;
}

at::Tensor makeStrided(at::IntArrayRef sizes, at::IntArrayRef strides,
                       std::optional<at::ScalarType> type,
                       std::optional<at::Layout> layout,
                       std::optional<at::Device> device,
                       std::optional<bool> pinned) {
  c10::impl::ExcludeDispatchKeyGuard once(kKey);
  at::Tensor lent = takeOffer(sizes, strides, type, device);
  return lent.defined()
             ? lent
             : at::empty_strided(sizes, strides, type, layout, device, pinned);
}

at::Tensor makeEmpty(at::IntArrayRef sizes, std::optional<at::ScalarType> type,
                     std::optional<at::Layout> layout,
                     std::optional<at::Device> device,
                     std::optional<bool> pinned,
                     std::optional<at::MemoryFormat> format) {
  c10::impl::ExcludeDispatchKeyGuard once(kKey);
  at::Tensor lent;
  if (!format || format == at::MemoryFormat::Contiguous)
    lent = takeOffer(sizes, c10::contiguous_strides(sizes), type, device);
  return lent.defined()
             ? lent
             : at::empty(sizes, type, layout, device, pinned, format);
}

bool isAt(const at::Tensor &place, const at::Tensor &result) {
  bool same = result.const_data_ptr() == place.const_data_ptr() &&
              result.sizes() == place.sizes() &&
              result.scalar_type() == place.scalar_type();
  for (int64_t dim = 0; same && dim < place.dim(); ++dim)
    same = place.size(dim) == 1 || place.stride(dim) == result.stride(dim);
  return same;
}

struct Registrations {
  Registrations() {
    others.fallback(torch::CppFunction::makeFallthrough());
    aten.impl("empty.memory_format", makeEmpty)
        .impl("empty_strided", makeStrided);
  }

  torch::Library others{torch::Library::IMPL, "_", kKey, __FILE__, __LINE__};
  torch::Library aten{torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__};
};

void registerOnce() {
  // Never destroyed, as the dispatcher may go first. Volatile, so that the
  // pointer is kept for a leak checker to find.
  [[maybe_unused]] static const Registrations *const volatile kKept =
      new Registrations;
}

} // namespace

std::vector<at::Tensor>
computeInto(at::TensorList places,
            const std::function<std::vector<at::Tensor>()> &kernel) {
  registerOnce();
  auto withdraw = c10::make_scope_exit([] { offers.clear(); });
  for (const at::Tensor &place : places)
    if (place.numel() > 0 && place.is_non_overlapping_and_dense() &&
        reinterpret_cast<uintptr_t>(place.const_data_ptr()) % kAlignment == 0)
      offers.push_back(place);
  std::vector<at::Tensor> results;
  {
    c10::impl::IncludeDispatchKeyGuard lending(kKey);
    results = kernel();
  }
  for (size_t index = 0; index < results.size(); ++index) {
    at::Tensor &result = results[index];
    if (!result.defined() ||
        (index < places.size() && isAt(places[index], result)))
      continue;
    if (std::ranges::any_of(places, [&](const at::Tensor &place) {
          return place.const_data_ptr() == result.storage().data();
        }))
      result = result.clone();
  }
  return results;
}

void storeResult(const at::Tensor &place, const at::Tensor &result) {
  if (!isAt(place, result))
    place.copy_(result);
}

} // namespace dsx
