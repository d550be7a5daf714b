// Loads a program's generated kernels and runs them on PyTorch's threads.

#pragma once

#include "runtime/executor/Backend.h"

namespace dsx {

class HostCode {
public:
  /// Throws dsx::Error if the code does not load or needs another processor.
  explicit HostCode(const proto::Program &program);
  HostCode(const HostCode &) = delete;
  HostCode &operator=(const HostCode &) = delete;
  ~HostCode();

  Backend::Action prepare(const proto::Launch &launch) const;

private:
  int descriptor = -1;
  void *library = nullptr;
};

/// Whether this processor is known to lack the feature with that LLVM name.
bool lacksHostFeature(std::string_view feature);

} // namespace dsx
