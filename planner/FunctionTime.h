// Plays one function of a program through on one rank of a cluster.

#pragma once

#include "planner/Cluster.h"

#include <map>

namespace dsx {

/// Where a rank's time goes, in seconds.
struct TimeBreakdown {
  void add(const TimeBreakdown &other);

  double matmuls = 0, fp8Matmuls = 0, attention = 0;
  /// All other instructions.
  double kernels = 0;
  /// Lost to communication beside it, and then waiting for that to end.
  double sharing = 0, waiting = 0;
  double update = 0;
  /// Waiting for the other stages of a pipeline.
  double idle = 0;
  /// The bytes that it sends, by the name of the mesh axis.
  std::map<std::string, double> traffic;
};

/// Which of a function's conditions hold; see Program.proto.
struct Facts {
  auto operator<=>(const Facts &) const = default;

  bool stale = false;
  bool reducing = true;
  bool hasDeferred = false;
  bool hasGradients = false;
};

struct FunctionTime {
  /// The time of one instruction, from the start of the function.
  struct Event {
    int instruction;
    double begin, end;
  };

  const proto::Function *function = nullptr;
  double seconds = 0;
  TimeBreakdown spent;
  /// On the compute stream, where they leave no gaps, and on the links.
  std::vector<Event> work, transfers;
};

FunctionTime timeFunction(const SizedProgram &sized,
                          const proto::Function &function,
                          const Cluster &cluster, Facts facts);

} // namespace dsx
