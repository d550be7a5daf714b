// Sorting rows by expert, and matmuls of the sorted rows.

#pragma once

#include "runtime/libtorch/Actions.h"

namespace dsx {

/// The elements of a tensor of counts, on the host. Throws dsx::Error unless
/// they are i64s, none of them negative.
std::vector<int64_t> readCounts(const at::Tensor &counts);

void runExperts(const TensorTask &task,
                const std::function<void(Matmul)> &multiply);

} // namespace dsx
