// Turns the planner's choices into the options that a user would pass.

#include "planner/Layout.h"

#include "passes/memory/MemoryPlan.h"
#include "passes/memory/RecomputePolicy.h"
#include "runtime/program/Error.h"

namespace dsx {
namespace {

constexpr Thrift fullThrift{Readiness::full, MemoryPlan::fastRows};

std::string formatBudget(int64_t bytes) {
  for (auto [shift, unit] : {std::pair{30, "GiB"}, {20, "MiB"}})
    if (bytes >> shift << shift == bytes)
      return concat(bytes >> shift, unit);
  return concat(bytes);
}

void setMemory(const Job &job, const Layout &layout, bool pinned,
               proto::Options &options) {
  if (layout.thrift == fullThrift && !options.has_recompute() &&
      !options.has_memory_budget())
    options.set_recompute("full");
  if (layout.thrift != Thrift() && options.recompute() != "full" &&
      !options.has_memory_budget())
    options.set_memory_budget(formatBudget(job.budget));
  if (pinned && options.has_memory_budget() && options.memory_plan().empty())
    for (int64_t entry : {layout.thrift.level, layout.thrift.chunkRows,
                          int64_t{job.offloads("activations")}})
      options.add_memory_plan(entry);
}

/// What the ranks would find out about their links at the start.
void setLinks(const Cluster &cluster, const Layout &layout,
              proto::Options &options) {
  constexpr double worthHiding = 0.25;
  options.set_target(cluster.target);
  if (cluster.hostRanks > 1 && cluster.hostRanks < cluster.ranks)
    options.set_host_ranks(static_cast<int32_t>(cluster.hostRanks));
  const Cluster::Connection &slowest =
      cluster.getSlowest(cluster.along(1, cluster.ranks));
  if (!options.link_bytes())
    options.set_link_bytes(
        std::llround(std::min(slowest.latency * slowest.bandwidth, 0x1p40)));
  if (layout.split.tp > 1 &&
      cluster.getSlowest(cluster.along(1, layout.split.tp)).overlap >=
          worthHiding)
    options.set_background_transport(true);
}

} // namespace

bool Job::offloads(std::string_view part) const {
  return (cluster.isGpu() || given.has_offload_dir()) &&
         std::ranges::count(given.offload(), part) > 0;
}

std::vector<int64_t> Job::getSymbols(int64_t count) const {
  std::vector<int64_t> values = symbols;
  if (rowSymbol)
    values[*rowSymbol] = count;
  return values;
}

int64_t roundBudget(int64_t bytes) {
  constexpr int64_t fewest = 256;
  return bytes >> 20 >= fewest ? bytes >> 20 << 20 : bytes;
}

std::vector<Thrift> listThrifts(const Job &job) {
  if (job.given.recompute() == "full")
    return {fullThrift};
  std::vector<Thrift> thrifts{{}, {0, MemoryPlan::fastRows}};
  if (job.given.recompute() != "none")
    for (int64_t level : {Readiness::free / 4, Readiness::free / 2,
                          Readiness::free * 3 / 4, Readiness::full})
      thrifts.push_back({level, MemoryPlan::fastRows});
  return thrifts;
}

proto::Options makeOptions(const Job &job, const Layout &layout, bool pinned) {
  proto::Options options = job.given;
  options.set_zero(layout.zero);
  options.set_dp(layout.dp);
  if (layout.zero)
    layout.shards == layout.dp ? options.clear_shard_size()
                               : options.set_shard_size(layout.shards);
  options.set_pp(layout.pp);
  if (layout.pp > 1)
    options.set_schedule(kScheduleNames[static_cast<size_t>(layout.schedule)]);
  options.set_tp(layout.split.tp);
  options.set_sp(layout.split.sp);
  options.set_ep(layout.split.ep);
  if (layout.split.ring)
    options.set_sp_mode("ring");
  std::vector<int64_t> symbols = job.getSymbols(layout.rows);
  options.mutable_size_hints()->Assign(symbols.begin(), symbols.end());
  setMemory(job, layout, pinned, options);
  if (layout.pp > 1 || options.has_memory_budget())
    options.set_microbatches(static_cast<int32_t>(layout.microBatches));
  setLinks(job.cluster, layout, options);
  return options;
}

} // namespace dsx
