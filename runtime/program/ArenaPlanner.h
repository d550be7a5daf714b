// Packs buffers with known lifetimes into one block of memory.

#pragma once

#include "runtime/program/Program.pb.h"

#include <cstdint>
#include <span>
#include <vector>

namespace dsx {

constexpr int64_t kArenaAlignment = 64;

/// A buffer that is live from instruction `first` to `last`, both included.
struct Lifetime {
  int64_t bytes;
  int first;
  int last;
};

struct ArenaLayout {
  /// One for each lifetime.
  std::vector<int64_t> offsets;
  int64_t bytes = 0;
};

/// One for each buffer of a valid function, given the values of Program.sizes.
/// Those outside the arena have no bytes.
std::vector<Lifetime> findLifetimes(const proto::Function &function,
                                    std::span<const int64_t> sizes);

/// Buffers that are live together get aligned ranges that do not overlap.
ArenaLayout planArena(std::span<const Lifetime> lifetimes);

} // namespace dsx
