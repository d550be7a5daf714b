// libFuzzer's interface between a fuzzer and its driver.

#pragma once

#include <algorithm>
#include <cstdint>
#include <random>
#include <string_view>

// NOLINTBEGIN(readability-identifier-naming): libFuzzer sets these names.
extern "C" {
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room,
                               unsigned seed);
/// The driver's own edit, which knows no format.
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);
}
// NOLINTEND(readability-identifier-naming)

namespace dsx::fuzz {

using Random = std::minstd_rand;

inline std::string_view view(const uint8_t *data, size_t size) {
  return {reinterpret_cast<const char *>(data), size};
}

/// Copies what fits of `bytes`, and returns its size.
inline size_t store(std::string_view bytes, uint8_t *data, size_t room) {
  return std::ranges::copy(bytes.substr(0, room), data).out - data;
}

/// A small number, or one at the edge of an integer type.
inline int64_t drawNumber(Random &random) {
  constexpr int64_t edges[] = {-1,        -2,        64,        1 << 20,
                               INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN,
                               1LL << 32, 1LL << 47, 1LL << 62};
  return random() % 3 ? static_cast<int64_t>(random() % 10)
                      : edges[random() % std::size(edges)];
}

} // namespace dsx::fuzz
