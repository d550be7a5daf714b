// A best-first search. Splitting an op further never makes it cheaper, so a
// splitting's computation alone bounds the time of all wider ones.

#include "planner/Candidates.h"

#include "options/Checks.h"
#include "passes/pipeline/Schedule.h"
#include "runtime/program/Error.h"

#include "llvm/Support/MathExtras.h"

namespace dsx {
namespace {

constexpr int mostSequenceRanks = 32, mostPipelineRanks = 64;

std::vector<int> listDivisors(int64_t number, int64_t most) {
  std::vector<int> divisors;
  for (int divisor = 1; divisor <= std::min(number, most); ++divisor)
    if (number % divisor == 0)
      divisors.push_back(divisor);
  return divisors;
}

/// `given` alone if it is set, or else those whose groups do not straddle
/// hosts.
std::vector<int> listDegrees(const Cluster &cluster, bool isSet, int given,
                             int64_t most) {
  if (isSet)
    return {given};
  std::vector<int> degrees = listDivisors(cluster.ranks, most);
  int64_t inHost = std::min(cluster.hostRanks, cluster.ranks);
  std::erase_if(degrees, [&](int degree) {
    return inHost % degree != 0 && degree % inHost != 0;
  });
  return degrees;
}

std::optional<int> findNext(const std::vector<int> &degrees, int degree) {
  auto found = std::ranges::upper_bound(degrees, degree);
  return found == degrees.end() ? std::nullopt : std::optional(*found);
}

} // namespace

Candidates::Candidates(const Job &job, Profiles &profiles,
                       std::vector<RecomputeLevel> recomputeLevels)
    : job(job), profiles(profiles), recomputeLevels(std::move(recomputeLevels)),
      sketcher(job) {
  const proto::Options &given = job.given;
  const Cluster &cluster = job.cluster;
  tps = listDegrees(cluster, given.has_tp(), given.tp(),
                    std::max<int64_t>(2 * cluster.hostRanks, 4));
  sps = listDegrees(cluster, given.has_sp(), given.sp(),
                    profiles.model.attends ? mostSequenceRanks : 1);
  eps = listDegrees(cluster, given.has_ep(), given.ep(),
                    std::min<int64_t>(profiles.model.experts, kMostSplitRanks));
  if (given.reproducible())
    tps = sps = eps = {1};
  pushSplitting({tps.front(), sps.front(), eps.front()}, 0);
}

void Candidates::pushSplitting(Splitting split, double bound) {
  for (bool ring : {false, true}) {
    split.ring = ring;
    ParallelConfig config;
    config.split = split;
    bool allowed = split.sp == 1 ? !ring
                                 : !job.given.has_sp_mode() ||
                                       ring == (job.given.sp_mode() == "ring");
    if (allowed && seen.insert(split).second)
      queue.push({bound, pushed++, config, std::nullopt});
  }
}

void Candidates::expand(Splitting split, double bound) {
  int64_t team = int64_t{split.tp} * split.sp, teams = job.cluster.ranks / team;
  try {
    if (job.cluster.ranks % (team * split.ep) == 0) {
      ParallelConfig config;
      config.split = split;
      config.recomputeLevel = recomputeLevels.front();
      pushStages(config);
      // Wider splittings have fewer data ranks, and so may have larger batches.
      int64_t rows = job.rows ? job.rows
                              : std::clamp<int64_t>(4 * job.globalBatch / teams,
                                                    1, job.globalBatch);
      const Profile &profile =
          profiles.get(job, split, config.recomputeLevel, rows);
      constexpr double doubt = 0.95;
      bound = std::max(bound, doubt * (profile.forward + profile.backward) *
                                  static_cast<double>(job.globalBatch) /
                                  static_cast<double>(rows * teams));
    }
  } catch (const Error &error) {
    problem = problem.empty() ? error.what() : problem;
  }
  for (auto [degree, degrees] : {std::pair{&Splitting::tp, &tps},
                                 {&Splitting::sp, &sps},
                                 {&Splitting::ep, &eps}}) {
    Splitting wider = split;
    std::optional<int> larger = findNext(*degrees, split.*degree);
    for (; larger; larger = findNext(*degrees, *larger)) {
      wider.*degree = *larger;
      if (job.cluster.ranks % (int64_t{wider.tp} * wider.sp * wider.ep) == 0) {
        pushSplitting(wider, bound);
        break;
      }
    }
  }
}

void Candidates::pushStages(ParallelConfig config) {
  using enum ScheduleKind;
  const proto::Options &given = job.given;
  int64_t left = job.cluster.ranks / config.split.tp / config.split.sp;
  for (int pp :
       listDivisors(left, given.has_pp() ? given.pp() : mostPipelineRanks)) {
    config.pp = pp;
    config.dp = static_cast<int>(left / pp);
    if ((given.has_pp() && pp != given.pp()) ||
        (given.has_dp() && config.dp != given.dp()) ||
        config.dp % config.split.ep != 0 || config.dp > job.globalBatch)
      continue;
    // GPipe is never faster than 1F1B, and holds more.
    std::vector<ScheduleKind> kinds{OneFOneB, ZeroBubble, Interleaved,
                                    ZeroBubbleV};
    if (pp == 1 || given.has_schedule())
      kinds = {parseScheduleKind(given.schedule()).value_or(OneFOneB)};
    for (ScheduleKind kind : kinds) {
      config.schedule = kind;
      // A stage is worth having with a matmul and its two gradients.
      int stages = countStages(kind, pp);
      bool suits = given.cut_at().empty()
                       ? stages <= profiles.model.matmuls / 3 || given.has_pp()
                       : stages == given.cut_at_size() + 1;
      if (pp == 1 || suits || kinds.size() == 1)
        pushBatches(config);
    }
  }
}

void Candidates::pushBatches(ParallelConfig config) {
  int64_t share = llvm::divideCeilSigned(job.globalBatch, config.dp);
  std::vector<int64_t> choices{job.rows};
  if (!job.rows && job.microBatches) {
    choices = {llvm::divideCeilSigned(share, job.microBatches)};
  } else if (!job.rows) {
    choices = {share};
    for (int64_t rows = 1; rows < share; rows *= 2)
      for (int64_t each : {rows, 3 * rows})
        if (each < share && share % each == 0)
          choices.push_back(each);
  }
  for (int64_t rows : choices) {
    config.rows = rows;
    config.microBatches = llvm::divideCeilSigned(share, rows);
    // Each data rank needs a micro-batch, and their count may be fixed.
    if (llvm::divideCeilSigned(job.globalBatch, rows) >= config.dp &&
        config.microBatches <= kMostMicroBatches &&
        (!job.microBatches || config.microBatches <= job.microBatches))
      pushZeros(config);
  }
}

void Candidates::pushZeros(ParallelConfig config) {
  const proto::Options &given = job.given;
  for (int zero = 0; zero <= 3; ++zero) {
    // Stages 1 and 2 differ only in how gradients accumulate.
    bool isTwin = zero == 2 && (config.pp > 1 || config.microBatches == 1);
    if (given.has_zero() ? zero != given.zero() : isTwin)
      continue;
    config.zero = zero;
    for (int shards : listDivisors(config.dp, config.dp)) {
      config.shards = shards;
      bool isWhole = shards == config.dp;
      bool splits = shards * config.split.sp > 1;
      if (given.has_shard_size()
              ? shards == given.shard_size() || (!zero && isWhole)
          : zero ? shards % config.split.ep == 0 &&
                       (splits || (isWhole && given.has_zero()))
                 : isWhole)
        push(config);
    }
  }
}

void Candidates::push(const ParallelConfig &config) {
  Sketch sketch =
      sketcher.draw(config, profiles.get(job, config.split,
                                         config.recomputeLevel, config.rows));
  // Of configurations that are as fast, the leaner comes first.
  constexpr double tieBreak = 0.002;
  double share = sketch.getMemory() / static_cast<double>(job.budget);
  queue.push({sketch.seconds * (1 + tieBreak * std::min(share, 1.0)), pushed++,
              config, sketch});
}

bool Candidates::fits(const ParallelConfig &config,
                      const Sketch &sketch) const {
  auto margin =
      margins.find({config.pp > 1, config.schedule, config.recomputeLevel});
  return optimism * sketch.getMemory() *
             (margin == margins.end() ? 1 : margin->second) <=
         static_cast<double>(job.budget);
}

void Candidates::tighten(ParallelConfig config, const Sketch &sketch) {
  auto later = std::ranges::upper_bound(recomputeLevels, config.recomputeLevel);
  if (later == recomputeLevels.end() ||
      optimism * sketch.state > static_cast<double>(job.budget))
    return;
  ParallelConfig utmost = config;
  utmost.recomputeLevel = recomputeLevels.back();
  config.recomputeLevel = *later;
  try {
    // The leanest is a little over what a recompute level below it may need.
    constexpr double slack = 0.85;
    Sketch least =
        sketcher.draw(utmost, profiles.get(job, config.split,
                                           utmost.recomputeLevel, config.rows));
    if (slack * least.getMemory() <= static_cast<double>(job.budget))
      push(config);
  } catch (const Error &error) {
    problem = problem.empty() ? error.what() : problem;
  }
}

std::optional<Candidate>
Candidates::next(llvm::function_ref<bool(const ParallelConfig &)> wanted,
                 double slowest) {
  while (!queue.empty() && queue.top().seconds <= slowest) {
    auto [seconds, number, config, sketch] = queue.top();
    queue.pop();
    if (!sketch) {
      expand(config.split, seconds);
      continue;
    }
    if (!wanted(config)) {
      spares.push_back({seconds, number, config, sketch});
      continue;
    }
    if (auto error = findOptionsError(makeOptions(job, config, true))) {
      problem = problem.empty() ? *error : problem;
      continue;
    }
    if (!leanest || sketch->getMemory() < leanest->sketch.getMemory())
      leanest = {config, *sketch};
    if (fits(config, *sketch))
      return Candidate{config, *sketch};
    tighten(config, *sketch);
  }
  return std::nullopt;
}

void Candidates::refuse(const Candidate &candidate, double bytes) {
  const auto &[config, sketch] = candidate;
  double &margin =
      margins[{config.pp > 1, config.schedule, config.recomputeLevel}];
  margin = std::max(margin, bytes / sketch.getMemory());
  tighten(config, sketch);
  recallSpares();
}

void Candidates::recallSpares() {
  for (const Node &spare : std::exchange(spares, {}))
    queue.push(spare);
}

} // namespace dsx
