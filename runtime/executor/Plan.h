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

bool isContiguous(const PlannedView &view);

struct PlannedBinding {
  std::vector<int64_t> sizes;
  int64_t elements;
};

/// Works out a function's tensors from the values of Program.sizes. Its members
/// throw dsx::Error for one that is negative or leaves its buffer.
class Extents {
public:
  Extents(const proto::Function &function, std::span<const int64_t> values)
      : function(function), values(values) {}

  PlannedBinding planBinding(const proto::Binding &binding) const;
  PlannedView planView(int index) const;
  int64_t getBufferBytes(int index) const;

private:
  int64_t getSize(int index) const;
  std::vector<int64_t>
  getSizes(const google::protobuf::RepeatedField<int> &indices) const;

  const proto::Function &function;
  std::span<const int64_t> values;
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
  /// What depends on a measured size is planned again as it is used: these
  /// sizes and views, and these buffers, each with the last instruction that
  /// uses it.
  std::vector<bool> measuredSizes;
  std::vector<bool> measuredViews;
  std::map<int, int> measuredBuffers;
};

/// Without its addresses. `input` is null for a collective in place.
Transfer planTransfer(const proto::Program &program,
                      const proto::Collective &collective,
                      const PlannedView *input, const PlannedView &output);

/// Plans a function of a valid program. Throws dsx::Error if, at these sizes, a
/// view leaves its buffer or an instruction races with a collective.
Plan makePlan(const proto::Program &program, const proto::Function &function,
              std::span<const int64_t> symbols, int rank = 0);

} // namespace dsx
