// Runs a built program on tensors.

#pragma once

#include "runtime/cpu/CpuBackend.h"
#include "runtime/cpu/Tensors.h"
#include "test/runtime/ProgramBuilder.h"

#include <ATen/TensorOperators.h>

namespace dsx {

/// An undefined tensor leaves its binding absent.
inline void run(const ProgramBuilder &builder,
                const std::vector<at::Tensor> &tensors, Call call = {}) {
  for (const at::Tensor &tensor : tensors)
    call.bindings.push_back(tensor.defined() ? std::optional(bindTensor(tensor))
                                             : std::nullopt);
  Executable(builder.program, makeCpuBackend).run("f", call);
}

} // namespace dsx
