// Integer arithmetic on a program's sizes, which refuses to overflow.

#pragma once

#include "runtime/program/Program.pb.h"

#include <cstdint>
#include <span>
#include <vector>

namespace dsx {

int64_t getElementBytes(proto::ElementType type);

/// These throw dsx::Error where the result does not fit.
int64_t addSizes(int64_t lhs, int64_t rhs);
int64_t multiplySizes(int64_t lhs, int64_t rhs);

/// The distance between ranks that are neighbours along an axis of the mesh.
int64_t getStride(const proto::Interface &interface, int axis);

/// The value of each of a valid program's sizes on one rank of the job. Sizes
/// that `measured` lacks count as zero.
std::vector<int64_t> evaluateSizes(const proto::Program &program,
                                   std::span<const int64_t> symbols,
                                   int rank = 0,
                                   std::span<const int64_t> measured = {});

} // namespace dsx
