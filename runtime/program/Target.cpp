// Reads the names of targets, and matches GPUs to chips.

#include "runtime/program/Target.h"

#include "runtime/program/Error.h"

#include <utility>

namespace dsx {

std::optional<Target> parseTarget(const proto::Options &options) {
  if (options.target() == "cpu")
    return Target();
  if (options.target() == "cuda:simulated")
    return Target{Target::Kind::Simulated, ""};
  for (const char *chip : kChips)
    if (options.target() == concat("cuda:", chip))
      return Target{Target::Kind::Cuda, chip};
  return std::nullopt;
}

std::optional<std::string> findChip(int capability) {
  std::optional<std::string> newest;
  for (std::string chip : kChips)
    if (std::stoi(chip.substr(chip.find('_') + 1)) <= capability)
      newest = std::move(chip);
  return newest;
}

} // namespace dsx
