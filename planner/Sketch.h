// A rough forecast of a layout, from a profile, in about a microsecond. It only
// decides which layouts are worth compiling.

#pragma once

#include "planner/Profiles.h"

namespace dsx {

struct Sketch {
  double getMemory() const { return state + activations; }

  double seconds = 0;
  /// In bytes. No recompute level lowers the first.
  double state = 0, activations = 0;
};

class Sketcher {
public:
  explicit Sketcher(const Job &job) : job(job) {}

  Sketch draw(const ParallelConfig &config, const Profile &profile);

private:
  /// Of a pipeline whose stages are equal, in units of a rank's time for one
  /// micro-batch and of the whole model's activation buffers for one.
  struct Filling {
    double idle = 0, held = 1;
  };

  Filling fill(const ParallelConfig &config);

  const Job &job;
  std::map<std::tuple<ScheduleKind, int, int64_t>, Filling> fillings;
};

} // namespace dsx
