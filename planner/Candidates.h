// Enumerates the layouts of a job that seem to fit, the fastest first.

#pragma once

#include "planner/Sketch.h"

#include <queue>
#include <set>

namespace dsx {

struct Candidate {
  ParallelConfig config;
  Sketch sketch;
};

/// A splitting is profiled, and a layout tried with more recompute level, only
/// when all that could be faster has been handed out.
class Candidates {
public:
  /// `recompute levels` go from the fastest to the leanest.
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

  /// A sketch's memory counts by this much. Under 1, layouts that may just fit
  /// get their chance.
  double optimism = 1;
  /// Of all that have been sketched, fitting or not.
  std::optional<Candidate> leanest;
  /// Why the first layout that was passed over is not possible.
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
    /// Without one, the node stands for all layouts of its splitting.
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
  /// How far sketches fell short of the real memory, for each kind of layout.
  std::map<std::tuple<bool, ScheduleKind, RecomputeLevel>, double> margins;
};

} // namespace dsx
