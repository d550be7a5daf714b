// A function with its sizes known: every view checked, every buffer placed.

#pragma once

#include "runtime/program/Program.pb.h"
#include "runtime/transport/Transport.h"

#include <cstdint>
#include <map>
#include <span>
#include <vector>

namespace dsx {

struct PlannedView {
  int buffer;
  proto::ElementType type;
  /// The bytes of the buffer that it spans; none if it has no elements.
  int64_t begin;
  int64_t end;
  int64_t elements;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
};

struct PlannedBinding {
  std::vector<int64_t> sizes;
  int64_t elements;
};

struct Plan {
  /// The values of Program.sizes.
  std::vector<int64_t> sizes;
  std::vector<PlannedBinding> bindings;
  std::vector<PlannedView> views;
  /// By buffer; only those in the arena mean anything.
  std::vector<int64_t> offsets;
  int64_t arenaBytes = 0;
  /// By instruction, without their addresses.
  std::map<int, Transfer> transfers;
};

/// Plans a function of a valid program. Throws dsx::Error if, at these sizes, a
/// view leaves its buffer or an instruction races with a collective.
Plan makePlan(const proto::Program &program, const proto::Function &function,
              std::span<const int64_t> symbols);

} // namespace dsx
