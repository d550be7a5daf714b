// Turns the planner's choices into the options that a user would pass.

#include "planner/ParallelConfig.h"

#include "options/Effects.h"
#include "passes/memory/MemoryPlan.h"
#include "passes/memory/Recompute.h"
#include "runtime/program/Error.h"
#include "runtime/program/Units.h"

namespace dsx {
namespace {

constexpr RecomputeLevel fullRecomputeLevel{RecomputeOptions::full,
                                            MemoryPlan::fastRows};

void setMemory(const Job &job, const ParallelConfig &config, bool pinned,
               proto::Options &options) {
  if (config.recomputeLevel == fullRecomputeLevel && !options.has_recompute() &&
      !options.has_memory_budget())
    options.set_recompute("full");
  if (config.recomputeLevel != RecomputeLevel() &&
      options.recompute() != "full" && !options.has_memory_budget())
    options.set_memory_budget(formatBytes(static_cast<double>(job.budget)));
  if (pinned && options.has_memory_budget() && options.memory_plan().empty())
    for (int64_t entry :
         {config.recomputeLevel.level, config.recomputeLevel.chunkRows,
          int64_t{offloads(job.given, "activations")}})
      options.add_memory_plan(entry);
}

/// What the ranks would find out about their links at the start.
void setLinks(const Cluster &cluster, const ParallelConfig &config,
              proto::Options &options) {
  constexpr double worthHiding = 0.25;
  *options.mutable_rates() = cluster.getRates();
  if (cluster.hostRanks > 1 && cluster.hostRanks < cluster.ranks)
    options.set_host_ranks(static_cast<int32_t>(cluster.hostRanks));
  const Cluster::Connection &slowest =
      cluster.getSlowest(cluster.along(1, cluster.ranks));
  if (!options.link_bytes())
    options.set_link_bytes(
        std::llround(std::min(slowest.latency * slowest.bandwidth, 0x1p40)));
  if (config.split.tp > 1 &&
      cluster.getSlowest(cluster.along(1, config.split.tp)).overlap >=
          worthHiding)
    options.set_background_transport(true);
}

} // namespace

std::vector<int64_t> Job::getSymbols(int64_t count) const {
  std::vector<int64_t> values = symbols;
  if (rowSymbol)
    values[*rowSymbol] = count;
  return values;
}

int ParallelConfig::countComplications() const {
  auto count = [](std::initializer_list<bool> facts) {
    return static_cast<int>(std::ranges::count(facts, true));
  };
  // An axis changes which batch a rank loads, or what it waits for in a layer.
  return 2 * count({pp > 1, split.tp > 1, split.sp > 1, split.ep > 1}) +
         count({split.ring, pp > 1 && schedule != ScheduleKind::OneFOneB,
                zero > 0 && shards < dp, recomputeLevel != RecomputeLevel()});
}

int64_t roundBudget(int64_t bytes) {
  return parseByteSize(formatBytes(static_cast<double>(bytes), Rounding::Down))
      .value_or(bytes);
}

std::vector<RecomputeLevel> listRecomputeLevels(const Job &job) {
  if (job.given.recompute() == "full")
    return {fullRecomputeLevel};
  std::vector<RecomputeLevel> recomputeLevels{{}, {0, MemoryPlan::fastRows}};
  if (job.given.recompute() != "none")
    for (int64_t level :
         {RecomputeOptions::free / 4, RecomputeOptions::free / 2,
          RecomputeOptions::free * 3 / 4, RecomputeOptions::full})
      recomputeLevels.push_back({level, MemoryPlan::fastRows});
  return recomputeLevels;
}

proto::Options makeOptions(const Job &job, const ParallelConfig &config,
                           bool pinned) {
  proto::Options options = job.given;
  options.set_zero(config.zero);
  options.set_dp(config.dp);
  if (config.zero)
    config.shards == config.dp ? options.clear_shard_size()
                               : options.set_shard_size(config.shards);
  options.set_pp(config.pp);
  if (config.pp > 1)
    options.set_schedule(kScheduleNames[static_cast<size_t>(config.schedule)]);
  options.set_tp(config.split.tp);
  options.set_sp(config.split.sp);
  options.set_ep(config.split.ep);
  if (config.split.ring)
    options.set_sp_mode("ring");
  std::vector<int64_t> symbols = job.getSymbols(config.rows);
  options.mutable_size_hints()->Assign(symbols.begin(), symbols.end());
  setMemory(job, config, pinned, options);
  if (config.pp > 1 || options.has_memory_budget())
    options.set_microbatches(static_cast<int32_t>(config.microBatches));
  setLinks(job.cluster, config, options);
  return options;
}

} // namespace dsx
