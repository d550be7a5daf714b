// Bytes that go from one rank to another.

#pragma once

#include <cstddef>
#include <cstdint>

namespace dsx {

/// A send meets the peer's next receive from this rank, which must be of the
/// same size. It may last until that receive is under way.
struct Message {
  enum class Kind : uint8_t { Send, Receive };
  Kind kind;
  int peer;
  std::byte *data;
  int64_t bytes;
};

} // namespace dsx
