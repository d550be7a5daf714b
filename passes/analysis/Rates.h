// How long a device takes over some effort. The passes and the planner both
// judge by this, the first with fixed rates and the second with a cluster's.

#pragma once

#include "runtime/program/Effort.h"

#include <algorithm>
#include <array>

namespace dsx {

/// What a device really achieves, in any one unit of time.
struct Rates {
  /// That of its arithmetic or of its memory traffic, whichever is longer.
  double getTime(const Effort &effort) const {
    auto type = static_cast<size_t>(effort.operands);
    bool attends = effort.kind == Effort::Kind::Attention;
    double rate = attends ? attention[type] : products[type];
    double half = attends ? halfLength : halfSide;
    double arithmetic = effort.flops > 0
                            ? effort.flops / rate * (1 + half * effort.thinness)
                            : 0;
    double bandwidth = effort.bytes < cacheBytes ? cache : memory;
    return overhead + std::max(arithmetic, effort.bytes / bandwidth);
  }

  /// FLOPs of large operands, in the order of Effort::Operands.
  std::array<double, 4> products{}, attention{};
  /// Bytes.
  double memory = 0;
  /// Of starting any op.
  double overhead = 0;
  /// A product with one side this short runs at half the rate, as does
  /// attention over this many keys.
  double halfSide = 0;
  double halfLength = 0;
  /// An op that touches less than `cacheBytes` moves this many instead.
  double cache = 0;
  double cacheBytes = 0;
};

} // namespace dsx
