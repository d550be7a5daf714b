// dsx.scan and dsx.scan_grad on tensors, for calls that run eagerly.

#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace dsx {

/// These take the op's operands and give its results. They throw dsx::Error if
/// the shapes do not fit each other.
std::vector<at::Tensor> computeScan(const std::vector<at::Tensor> &operands,
                                    int64_t chunk);
std::vector<at::Tensor> computeScanGrad(const std::vector<at::Tensor> &operands,
                                        int64_t chunk);

} // namespace dsx
