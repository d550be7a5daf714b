// PyTorch's view of the imaginary GPUs: a device type named "gpu", which
// stands in for "cuda".

#pragma once

#include "test/gpu/doubles/Machine.h"

#include <ATen/core/Tensor.h>

namespace dsx::doubles {

constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;

Stream &getCurrentStream(c10::Device device);
c10::Allocator &getDeviceAllocator();
bool isPinned(const at::Tensor &tensor);

/// While one exists, the thread is computing an op on the host that a GPU would
/// compute itself. The copies that this takes are not the program's.
struct Emulation {
  Emulation();
  Emulation(const Emulation &) = delete;
  Emulation &operator=(const Emulation &) = delete;
  ~Emulation();
};

} // namespace dsx::doubles
