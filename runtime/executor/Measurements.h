// The sizes that a call finds as it runs, and the views and memory that depend
// on them.

#pragma once

#include "runtime/executor/Executable.h"

namespace dsx {

class Measurements {
public:
  Measurements(const proto::Program &program, const proto::Function &function,
               const Plan &plan, const Call &call, int rank, Backend &backend);

  /// The values of Program.sizes so far.
  std::span<const int64_t> getSizes() const {
    return sizes.empty() ? plan.sizes : sizes;
  }
  void measure(int index, std::span<const int64_t> counts);
  /// A view that the plan marks as measured. It is valid until `finish`.
  const PlannedView &planView(int index);
  /// The memory of a buffer of a measured size; nothing for any other buffer.
  std::optional<std::byte *> findMemory(int buffer);
  /// Frees what no instruction after this one uses.
  void finish(int instruction);

  Outcome outcome;

private:
  void evaluate();

  const proto::Program &program;
  const proto::Function &function;
  const Plan &plan;
  const Call &call;
  int rank;
  Backend &backend;
  std::vector<int64_t> sizes;
  std::list<PlannedView> views;
  /// By buffer.
  std::map<int, std::shared_ptr<std::byte>> temporaries;
};

} // namespace dsx
