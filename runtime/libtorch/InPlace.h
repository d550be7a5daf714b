// Has a kernel that allocates its own results put them where they are wanted.

#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace dsx {

/// Calls `kernel`. Its first allocation that is like one of `places` gets that
/// memory, so a place may be overwritten whatever the results are. Each result
/// then is the place of its number, or lies apart from all of them.
///
/// The kernel must read none of the places, and keep nothing that it allocates.
std::vector<at::Tensor>
computeInto(at::TensorList places,
            const std::function<std::vector<at::Tensor>()> &kernel);

/// Copies `result` to `place`, unless it is there.
void storeResult(const at::Tensor &place, const at::Tensor &result);

} // namespace dsx
