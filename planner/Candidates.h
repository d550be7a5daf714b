// Enumerates the configurations of a job that seem to fit, the fastest first.

#pragma once

#include "planner/Profiles.h"

#include <queue>
#include <set>

namespace dsx {

/// A rough forecast of a configuration, from a profile, in about a microsecond.
/// It only decides which configurations are worth compiling.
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

struct Candidate {
  ParallelConfig config;
  Sketch sketch;
};

/// A splitting is profiled, and a configuration tried with more recomputation,
/// only when all that could be faster has been handed out.
class Candidates {
public:
  /// `recomputeLevels` go from the fastest to the leanest.
  Candidates(const Job &job, Profiles &profiles,
             std::vector<RecomputeLevel> recomputeLevels);

  static bool wantsAny(const ParallelConfig &) { return true; }
  /// The next that is `wanted`, unless it would take over `slowest` seconds.
  std::optional<Candidate>
  next(llvm::function_ref<bool(const ParallelConfig &)> wanted = wantsAny,
       double slowest = INFINITY);

  /// Says that one did not fit, so that it and its like are judged more
  /// strictly.
  void refuse(const Candidate &candidate, double bytes);

  /// Offers again those that were not wanted.
  void recallSpares();

  /// A sketch's memory counts by this much. Under 1, configurations that may
  /// just fit get their chance.
  double optimism = 1;
  /// Of all that have been sketched, fitting or not.
  std::optional<Candidate> leanest;
  /// Why the first configuration that was passed over is not possible.
  std::string problem;

private:
  struct Node {
    bool operator<(const Node &other) const {
      return std::tie(other.seconds, other.number) < std::tie(seconds, number);
    }

    /// A bound, where there is no sketch yet.
    double seconds;
    size_t number;
    ParallelConfig config;
    /// Without one, the node stands for all configurations of its splitting.
    std::optional<Sketch> sketch;
  };

  void push(const ParallelConfig &config);
  void pushSplitting(Splitting split, double bound);
  void expand(Splitting split, double bound);
  void pushStages(ParallelConfig config);
  void pushBatches(ParallelConfig config);
  void pushZeros(ParallelConfig config);
  bool fits(const ParallelConfig &config, const Sketch &sketch) const;
  void tighten(ParallelConfig config, const Sketch &sketch);

  const Job &job;
  Profiles &profiles;
  std::vector<RecomputeLevel> recomputeLevels;
  Sketcher sketcher;
  std::vector<int> tps, sps, eps;
  std::priority_queue<Node> queue;
  /// Not wanted, unless one that was should be refused.
  std::vector<Node> spares;
  size_t pushed = 0;
  std::set<Splitting> seen;
  /// How far sketches fell short of the real memory, for each kind of
  /// configuration.
  std::map<std::tuple<bool, ScheduleKind, RecomputeLevel>, double> margins;
};

/// For a job that does not fit: changes of which each should be enough, as
/// phrases such as "128 ranks". They rest on sketches.
std::vector<std::string> advise(const Job &job, Profiles &profiles);

} // namespace dsx
