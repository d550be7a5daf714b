// Divides a profile evenly among the stages, and adds what ZeRO holds and
// sends.

#include "options/Checks.h"
#include "options/Effects.h"
#include "passes/pipeline/Schedule.h"
#include "planner/Candidates.h"
#include "planner/Forecast.h"

namespace dsx {
namespace {

using proto::Collective;

/// What one kind of weights costs a rank.
struct ParameterCost {
  CommCost gather, reduce;
  double update = 0, bytes = 0;
};

/// Such weights are the same on all data ranks but those `apart` along ep.
void addParameterCost(const Job &job, const ParallelConfig &config,
                      const Profile::Weights &weights, int apart,
                      ParameterCost &parameters) {
  constexpr double fewestBuckets = kFewestBuckets;
  const Cluster &cluster = job.cluster;
  auto [tp, sp, ep, ring] = config.split;
  int64_t copies = int64_t{config.dp} * sp / apart;
  int64_t shards = config.zero ? int64_t{config.shards} * sp / apart : 1;
  auto bucketBytes = static_cast<double>(findMostBucketBytes(shards));
  double buckets =
      std::max(std::min(weights.tensors,
                        std::max(weights.stored / bucketBytes, fewestBuckets)) /
                   config.pp,
               1.0);
  auto time = [&](Collective::Kind kind, CommGroup group, double bytes) {
    CommCost one = cluster.time(kind, group, bytes / buckets);
    return bytes > 0 ? CommCost{one.seconds * buckets, one.taken * buckets}
                     : CommCost();
  };
  double stored = weights.stored / config.pp, sent = weights.sent / config.pp;
  double trained = weights.trained / config.pp;
  auto slices = static_cast<double>(shards);
  CommGroup sharers = cluster.along(int64_t{tp} * apart, shards);
  CommGroup replicas = cluster.along(shards * tp * apart, copies / shards);
  // Below stage 3, only weights that have changed are gathered.
  double changed = stored > 0 && config.zero < 3 ? trained / stored : 1;
  parameters.gather += time(Collective::ALL_GATHER, sharers, sent * changed);
  parameters.reduce += time(Collective::REDUCE_SCATTER, sharers, trained);
  parameters.reduce += time(Collective::ALL_REDUCE, replicas, trained / slices);

  bool parksState = offloads(job.given, "optimizer");
  double moments = weights.moments / config.pp / slices;
  parameters.update +=
      timeUpdate(cluster, trained / slices, moments, parksState);
  bool hasCopy = sent < stored && shards > 1;
  double held = config.zero == 3 ? stored / slices
                : hasCopy        ? sent + (parksState ? 0 : stored / slices)
                                 : stored;
  if (job.given.reference_model() && stored > 0)
    held *= 1 + trained / stored;
  parameters.bytes += offloads(job.given, "parameters") ? 0 : held;
  parameters.bytes += parksState ? 0 : trained / slices + moments;
  if (copies > 1 &&
      (config.pp > 1 || (config.zero < 2 && config.microBatches > 1)))
    parameters.bytes += trained;
}

/// Of computation with communication beside it.
double overlap(double seconds, const CommCost &comm) {
  return std::max(seconds + comm.taken, comm.seconds);
}

} // namespace

Sketcher::Filling Sketcher::fill(const ParallelConfig &config) {
  // Once a pipeline is full, further micro-batches change neither figure.
  int64_t count = std::min(config.microBatches, int64_t{3} * config.pp);
  auto [entry, first] =
      fillings.try_emplace({config.schedule, config.pp, count});
  if (first) {
    int stages = countStages(config.schedule, config.pp);
    std::vector<StageCosts> costs(stages);
    Simulation simulation =
        simulateWorkAlone(makeSchedule(config.schedule, config.pp,
                                       static_cast<int>(count), costs),
                          costs);
    const RankUsage &fullest = *std::ranges::max_element(
        simulation.ranks, {}, &RankUsage::mostInFlight);
    entry->second = {(simulation.duration / fullest.busy - 1) *
                         static_cast<double>(count),
                     static_cast<double>(fullest.mostInFlight) / stages};
  }
  Filling filling = entry->second;
  if (config.schedule == ScheduleKind::GPipe)
    filling.held = static_cast<double>(config.microBatches) / config.pp;
  return filling;
}

Sketch Sketcher::draw(const ParallelConfig &config, const Profile &profile) {
  const Cluster &cluster = job.cluster;
  ParameterCost parameters;
  addParameterCost(job, config, profile.dense, 1, parameters);
  addParameterCost(job, config, profile.experts, config.split.ep, parameters);
  // A layer's own collectives queue behind those of buckets, and it waits.
  double busy =
      profile.travelling / (profile.forward + profile.backward + 1e-9);
  for (CommCost *comm : {&parameters.gather, &parameters.reduce})
    comm->taken += std::min(2 * busy, 0.5) * (comm->seconds - comm->taken);
  int stages = config.pp > 1 ? countStages(config.schedule, config.pp) : 1;
  double forward = profile.forward / config.pp;
  double backward = profile.backward / config.pp;
  auto count = static_cast<double>(config.microBatches);

  // A step pays for these once, unless it does for each micro-batch.
  CommCost beside = config.zero == 3 ? parameters.gather : CommCost();
  double gathering = overlap(forward, parameters.gather) - forward;
  double plain = overlap(backward, beside);
  double reducing = overlap(backward, beside += parameters.reduce) - plain;
  double each = forward + plain;
  each += config.zero == 3 ? std::exchange(gathering, 0) : 0;
  if (job.given.reference_model())
    each += config.zero == 3 ? overlap(forward, parameters.gather) : forward;
  Filling filling;
  double seconds = 0;
  if (config.pp == 1) {
    each += config.zero >= 2 ? std::exchange(reducing, 0) : 0;
    seconds = count * each + gathering + reducing;
  } else {
    filling = fill(config);
    CommCost send = cluster.time(
        Collective::SEND_NEXT,
        cluster.along(cluster.ranks / config.pp, config.pp), profile.handed);
    double sends = 2.0 * (stages - 1) / config.pp;
    each = overlap(each, {2 * sends * send.seconds, sends * send.taken});
    seconds = (count + filling.idle) * each + config.pp * gathering +
              2 * (stages - 1) * send.seconds + parameters.reduce.seconds;
  }
  // Weight gradients that wait keep gradients of about half the activation
  // buffer's size.
  constexpr double withGradients = 1.5;
  double saved = offloads(job.given, "activations") ? 0 : profile.saved;
  if (config.pp > 1)
    saved = (saved + stages * profile.handed) *
            (splitsBackward(config.schedule) ? withGradients : 1);
  return {seconds + parameters.update, parameters.bytes,
          saved * filling.held + profile.working +
              (config.zero == 3 ? 2 * profile.largestGather : 0)};
}

} // namespace dsx
