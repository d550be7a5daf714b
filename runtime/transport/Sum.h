// The arithmetic of reductions, shared by all links so that they agree bit for
// bit.

#pragma once

#include "runtime/program/Program.pb.h"

#include <cstddef>
#include <cstdint>
#include <span>

namespace dsx {

/// Adds two or more `terms` of `bytes` each, in order. `sum` may be one of
/// them. 16-bit floats are added in 32 bits, integers wrap, and booleans are
/// or-ed.
void addTerms(proto::ElementType type, std::span<const std::byte *const> terms,
              std::byte *sum, int64_t bytes);

} // namespace dsx
