// The instructions of a mixture of experts, with no wait for the GPU.

#pragma once

#include "runtime/libtorch/Actions.h"

namespace dsx {

/// Returns false, and does nothing, where it would be no better than
/// runHostExperts. `chip` is the program's.
bool runDeviceExperts(const TensorTask &task, std::string_view chip);

} // namespace dsx
