// Plays the communication streams of GPUs through, to prove that NCCL's kernels
// all end and that each meets its own counterpart.

#pragma once

#include "runtime/program/Streams.h"

#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace dsx {

/// Queues a collective or a message, once the rank's earlier commands are done.
/// It ends when it is first on its stream on all of `ranks`. Other streams do
/// not hold it up, since each has multiprocessors of its own.
struct StreamStart {
  bool operator==(const StreamStart &) const = default;

  Stream stream;
  /// In ascending order.
  std::vector<int> ranks;
  /// What travels. NCCL has no names, so it would mix up two that differ.
  std::string name;
};

/// Holds the rank up until what an earlier command has started has ended.
struct StreamWait {
  size_t command;
};

using StreamCommands = std::vector<std::variant<StreamStart, StreamWait>>;

/// Why ranks with these commands would hang or mix up their data, if they
/// would.
std::optional<std::string>
findStreamFault(const std::vector<StreamCommands> &ranks);

} // namespace dsx
