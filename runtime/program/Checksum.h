// A hash for noticing damage and disagreement. It is no defence against
// forgery.

#pragma once

#include <cstdint>
#include <string_view>

namespace dsx {

constexpr uint64_t kEmptyChecksum = 0xcbf29ce484222325;

/// FNV-1a of `bytes`, continuing from the checksum of what came before.
inline uint64_t checksum(std::string_view bytes,
                         uint64_t before = kEmptyChecksum) {
  for (char byte : bytes)
    before = (before ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return before;
}

} // namespace dsx
