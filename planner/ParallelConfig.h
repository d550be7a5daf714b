// What the planner is asked, and the choices that make up an answer.

#pragma once

#include "options/ScheduleKind.h"
#include "planner/Cluster.h"
#include "runtime/program/Options.pb.h"

#include <optional>

namespace dsx {

struct Job {
  /// The values of the symbols for a micro-batch of so many rows.
  std::vector<int64_t> getSymbols(int64_t rows) const;

  Cluster cluster;
  /// All that is set here is kept. Its target is the cluster's.
  proto::Options given;
  /// The bytes that a rank may use.
  int64_t budget = 0;
  /// The rows of a step, over all data ranks.
  int64_t globalBatch = 1;
  /// The rows of a micro-batch, and the micro-batches of a data rank in a step.
  /// Each is 0 if it may be chosen.
  int64_t rows = 0;
  int64_t microBatches = 0;
  /// Those but for the rows' own, which is `rowSymbol`.
  std::vector<int64_t> symbols;
  std::optional<int64_t> rowSymbol;
};

/// How the ops of a layer are shared out.
struct Splitting {
  auto operator<=>(const Splitting &) const = default;

  int tp = 1, sp = 1, ep = 1;
  bool ring = false;
};

/// A setting of the memory plan; see MemoryPlan.h.
struct RecomputeLevel {
  auto operator<=>(const RecomputeLevel &) const = default;

  int64_t level = 0;
  int64_t chunkRows = 0;
};

struct ParallelConfig {
  /// How much there is to go wrong, and to understand: the more, the greater.
  int countComplications() const;

  Splitting split;
  int pp = 1, dp = 1, zero = 0, shards = 1;
  ScheduleKind schedule = ScheduleKind::OneFOneB;
  RecomputeLevel recomputeLevel;
  int64_t rows = 1, microBatches = 1;
};

/// Down to a figure that reads well in a line of options.
int64_t roundBudget(int64_t bytes);

/// Those that the job's options allow, from the fastest to the leanest.
std::vector<RecomputeLevel> listRecomputeLevels(const Job &job);

/// The options that compile `config`, which have yet to be checked. With
/// `pinned`, a budget is met by the configuration's own recompute level and not
/// by a search.
proto::Options makeOptions(const Job &job, const ParallelConfig &config,
                           bool pinned);

} // namespace dsx
