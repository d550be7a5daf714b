// The devices that programs are compiled for.

#pragma once

#include "runtime/program/Options.pb.h"

#include <array>
#include <cstdint>
#include <optional>
#include <string>

namespace dsx {

/// PTX for one of these also runs on later chips.
inline constexpr std::array kChips{"sm_80", "sm_86",  "sm_89",
                                   "sm_90", "sm_100", "sm_120"};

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

} // namespace dsx
