// The one place where options are checked, whoever filled them in.

#pragma once

#include "runtime/program/Options.pb.h"

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace dsx {

struct Target {
  /// `Simulated` is the host running kernels as they are mapped for a GPU.
  enum class Kind : uint8_t { Cpu, Cuda, Simulated };
  Kind kind = Kind::Cpu;
  /// For `Cuda`, such as "sm_90".
  std::string chip;
};

/// Nothing if the options name a target that dsx does not know.
std::optional<Target> parseTarget(const proto::Options &options);

/// The chip to compile for, given a compute capability such as 90. Nothing if
/// that is older than all.
std::optional<std::string> findChip(int capability);

/// Says what is wrong with `options` and how to mend it, if anything is.
std::optional<std::string> findOptionsError(const proto::Options &options);

/// Reads a size such as "40GiB", "1.5 GB" or "1048576".
std::optional<int64_t> parseByteSize(std::string_view text);

} // namespace dsx
