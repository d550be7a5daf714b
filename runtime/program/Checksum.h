// A hash for noticing damage and disagreement. It is no defence against
// forgery.

#pragma once

#include <cstdint>
#include <string_view>

namespace dsx {

constexpr uint64_t kEmptyChecksum = 0xcbf29ce484222325;

/// FNV-1a of `bytes`, continuing from the checksum of what came before.
uint64_t checksum(std::string_view bytes, uint64_t before = kEmptyChecksum);

} // namespace dsx
