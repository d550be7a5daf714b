// Changes the job in one way at a time, until its leanest configurations fit.

#include "planner/Candidates.h"
#include "runtime/program/Error.h"
#include "runtime/program/Names.h"
#include "runtime/program/Units.h"

namespace dsx {
namespace {

/// Sketches are not exact, and advice should be on the safe side.
constexpr double caution = 1.1;

class Adviser {
public:
  Adviser(const Job &job, Profiles &profiles) : job(job), profiles(profiles) {}

  std::vector<std::string> run() {
    freeOptions();
    addRanks();
    shrink();
    offload();
    addMemory();
    return advice;
  }

private:
  bool fits(Job changed) {
    changed.budget = std::llround(static_cast<double>(job.budget) / caution);
    return Candidates(changed, profiles, {listRecomputeLevels(changed).back()})
        .next()
        .has_value();
  }

  void freeOptions() {
    Job freed = job;
    const google::protobuf::Reflection &fields = *freed.given.GetReflection();
    bool wasSet = false;
    for (const char *name : {"zero", "shard_size", "pp", "schedule", "tp", "sp",
                             "sp_mode", "ep", "recompute"}) {
      const auto *field = proto::Options::descriptor()->FindFieldByName(name);
      wasSet |= fields.HasField(freed.given, field);
      fields.ClearField(&freed.given, field);
    }
    freed.given.clear_dp();
    if (wasSet && fits(freed))
      advice.emplace_back("another layout, if dsx may choose all of it");
  }

  void addRanks() {
    constexpr int64_t mostTimes = 1024;
    Job larger = job;
    larger.given.clear_dp();
    for (int64_t times = 2; times <= mostTimes; times *= 2) {
      Cluster &cluster = larger.cluster;
      cluster.ranks = job.cluster.ranks * times;
      if (cluster.ranks > cluster.hostRanks &&
          cluster.ranks % cluster.hostRanks)
        cluster.hostRanks = job.cluster.ranks;
      // Only memory counts here, so a link that is not known may be any.
      for (auto *link : {&cluster.hostLink, &cluster.network})
        if (link->bandwidth == 0)
          link->bandwidth = cluster.memoryBandwidth;
      for (int64_t batch : {job.globalBatch, job.globalBatch * times}) {
        larger.globalBatch = batch;
        if (fits(larger))
          return advice.push_back(
              concat(cluster.ranks, " ranks",
                     batch == job.globalBatch
                         ? ""
                         : concat(" and a global batch of ", batch)));
      }
    }
  }

  void shrink() {
    Job smaller = job;
    smaller.microBatches = 0;
    smaller.rows = job.rowSymbol ? 1 : job.rows;
    if ((job.rows > 1 || job.microBatches) && fits(smaller))
      return advice.push_back(concat("more micro-batches, of fewer rows"));
    constexpr int64_t shortest = 16;
    smaller = job;
    for (int64_t longest = 2 * shortest; longest >= 2 * shortest;) {
      longest = 0;
      for (auto [index, size] : llvm::enumerate(smaller.symbols))
        if (static_cast<int64_t>(index) != job.rowSymbol)
          longest = std::max(longest, size = std::max<int64_t>(size / 2, 1));
      if (longest > 0 && fits(smaller))
        return advice.push_back(concat("rows of ", longest, " tokens"));
    }
  }

  void offload() {
    if (!job.given.offload().empty())
      return;
    Job parked = job;
    parked.given.add_offload("optimizer");
    bool needsDisk = !job.cluster.isGpu() && !job.given.has_offload_dir();
    if (needsDisk)
      parked.given.set_offload_dir(".");
    if (fits(parked))
      advice.push_back(concat("offload=\"optimizer\"",
                              needsDisk ? " with an offload_dir" : ""));
  }

  void addMemory() {
    Job hopeless = job;
    hopeless.budget = 1;
    Candidates all(hopeless, profiles, {listRecomputeLevels(job).back()});
    all.next();
    if (all.leanest)
      advice.push_back(formatBytes(caution * all.leanest->sketch.getMemory()) +
                       " for each rank");
  }

  const Job &job;
  Profiles &profiles;
  std::vector<std::string> advice;
};

} // namespace

std::vector<std::string> advise(const Job &job, Profiles &profiles) {
  return Adviser(job, profiles).run();
}

} // namespace dsx
