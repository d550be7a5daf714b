// What code is generated for, and with.

#pragma once

#include "runtime/program/Target.h"

#include <string>

namespace dsx {

struct CodegenOptions {
  Target target;
  /// Where compiled host kernels are kept, if anywhere.
  std::string kernelCache;
  /// NVIDIA's libdevice.10.bc, if not that of the CUDA toolkit.
  std::string libdevice;
  /// Leave the kernels out: the program is only to be measured.
  bool outline = false;
};

} // namespace dsx
