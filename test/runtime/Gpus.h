// Opens the doubles' GPUs as the runtime opens real ones.

#pragma once

#include "runtime/cuda/NcclTransport.h"

namespace dsx {

inline std::shared_ptr<Gpu> openGpu(int index) {
  c10::Device device(at::kPrivateUse1, static_cast<c10::DeviceIndex>(index));
  return std::make_shared<Gpu>(device, DSX_GPU_DOUBLES);
}

inline std::shared_ptr<Lane> openLane(int index) {
  return std::make_shared<Lane>(openGpu(index), DSX_GPU_DOUBLES);
}

} // namespace dsx
