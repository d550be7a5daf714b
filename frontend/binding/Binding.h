// What the files of dsx._runtime share. _runtime.pyi documents the module.

#pragma once

#include "runtime/executor/Executable.h"
#include "runtime/program/ProgramFile.h"

#include <torch/csrc/utils/pybind.h>

namespace dsx {

using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

struct TorchExecutable : Executable {
  TorchExecutable(const pybind11::bytes &file, c10::Device device,
                  const BackendFactory &makeBackend)
      : Executable(decodeProgram(static_cast<std::string_view>(file)),
                   makeBackend),
        device(device) {}

  /// Where its tensors must be.
  c10::Device device;
};

/// Only in builds with the CUDA back end.
void bindCuda(pybind11::module_ &module);

void bindCalls(pybind11::module_ &module);

} // namespace dsx
