// Which of a GPU's communication streams carries a mesh axis's collectives.

#pragma once

#include <cstdint>
#include <string_view>

namespace dsx {

enum class Stream : uint8_t { Buckets, Messages, Tensors, Tokens };

/// Each gets this share of the GPU's multiprocessors.
inline constexpr int kStreams = 4;

/// For the name of a mesh entry. Groups of ranks along axes carry buckets.
inline Stream findStream(std::string_view axis) {
  if (axis == "pp")
    return Stream::Messages;
  if (axis == "tp")
    return Stream::Tensors;
  return axis == "sp" || axis == "ep" ? Stream::Tokens : Stream::Buckets;
}

} // namespace dsx
