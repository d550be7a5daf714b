// The arithmetic of reductions, shared by all links so that they agree bit for
// bit.

#pragma once

#include "runtime/program/Program.pb.h"

#include <cstddef>
#include <cstdint>
#include <span>

namespace dsx {

struct Summation {
  proto::ElementType type;
  /// For floats: a factor for the total, and whether that is then added to
  /// what `sum` holds.
  double scale = 1;
  bool adds = false;
};

/// Adds one or more `terms` of `bytes` each, in order. `sum` may be one of
/// them. 16-bit floats are added in 32 bits, integers wrap, and booleans are
/// or-ed.
void addTerms(const Summation &how, std::span<const std::byte *const> terms,
              std::byte *sum, int64_t bytes);

} // namespace dsx
