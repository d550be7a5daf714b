// The host's copies of the counts that size tensors and messages. Reading any
// waits for the device, so one read takes all that the function will need and
// that are already final. Those that are literals take none.

#pragma once

#include "runtime/executor/Backend.h"

namespace dsx {

class HostCounts {
public:
  using Locate = std::function<Operand(int view)>;

  HostCounts(const proto::Function &function, const Plan &plan,
             const std::vector<bool> &conditions, Backend &backend,
             Locate locate)
      : function(function), plan(plan), conditions(conditions),
        backend(backend), locate(std::move(locate)) {}

  /// The elements of an input of `instruction`, which is about to run.
  std::vector<int64_t> read(int view, int instruction);

private:
  /// The instructions between which a view has its last values, and is used.
  struct Span {
    int written = -1, used = -1;
  };

  void findSpans();

  const proto::Function &function;
  const Plan &plan;
  const std::vector<bool> &conditions;
  Backend &backend;
  Locate locate;
  // By view.
  std::map<int, Span> spans;
  std::map<int, std::vector<int64_t>> known;
};

} // namespace dsx
