// Collectives on a device's memory that go through the host's. They are slow
// and overlap with nothing, but work where NCCL does not: among ranks that
// share a GPU.

#pragma once

#include "runtime/transport/Transport.h"

#include <c10/core/Device.h>

#include <memory>

namespace dsx {

std::shared_ptr<Transport> makeStagedTransport(std::shared_ptr<Transport> host,
                                               c10::Device device);

} // namespace dsx
