// Times a device's work by events, so that the host need not wait for it.

#pragma once

#include "runtime/transport/WaitClock.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace dsx {

/// Its name differs between releases of PyTorch.
inline constexpr c10::EventFlag kTimedEvent = []<typename Flag>(Flag) {
  if constexpr (requires { Flag::TIMING; })
    return Flag::TIMING;
  else
    return Flag::BACKEND_DEFAULT;
}(c10::EventFlag());

/// Its instants are on the calling thread's current stream.
Timer makeDeviceTimer(c10::Device device);

} // namespace dsx
