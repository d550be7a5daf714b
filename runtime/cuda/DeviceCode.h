// Loads a program's PTX and launches its kernels on the current stream.

#pragma once

#include "runtime/cuda/Gpu.h"
#include "runtime/executor/Backend.h"

namespace dsx {

class DeviceCode {
public:
  /// Throws dsx::Error if the program is not for this GPU, or does not load.
  DeviceCode(const proto::Program &program, const Gpu &gpu);
  DeviceCode(const DeviceCode &) = delete;
  DeviceCode &operator=(const DeviceCode &) = delete;
  ~DeviceCode();

  /// The action must run within a Gpu::Scope.
  Backend::Action prepare(const proto::Launch &launch) const;

private:
  const Gpu &gpu;
  CUmodule module = nullptr;
};

} // namespace dsx
