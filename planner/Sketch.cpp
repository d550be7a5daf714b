// Divides a profile evenly among the stages, and adds what ZeRO holds and
// sends.

#include "planner/Sketch.h"

#include "passes/pipeline/Schedules.h"
#include "planner/Forecast.h"

namespace dsx {
namespace {

using proto::Collective;

/// What one kind of weights costs a rank.
struct Upkeep {
  Trip gather, reduce;
  double update = 0, bytes = 0;
};

/// Such weights are the same on all data ranks but those `apart` along ep.
void addUpkeep(const Job &job, const Layout &layout,
               const Profile::Weights &weights, int apart, Upkeep &upkeep) {
  constexpr double bucketBytes = 32 << 20, fewestBuckets = 16;
  const Cluster &cluster = job.cluster;
  auto [tp, sp, ep, ring] = layout.split;
  int64_t copies = int64_t{layout.dp} * sp / apart;
  int64_t shards = layout.zero ? int64_t{layout.shards} * sp / apart : 1;
  double buckets =
      std::max(std::min(weights.tensors,
                        std::max(weights.stored / bucketBytes, fewestBuckets)) /
                   layout.pp,
               1.0);
  auto time = [&](Collective::Kind kind, Party party, double bytes) {
    Trip one = cluster.time(kind, party, bytes / buckets);
    return bytes > 0 ? Trip{one.seconds * buckets, one.taken * buckets}
                     : Trip();
  };
  double stored = weights.stored / layout.pp, sent = weights.sent / layout.pp;
  double trained = weights.trained / layout.pp;
  auto slices = static_cast<double>(shards);
  Party sharers = cluster.along(int64_t{tp} * apart, shards);
  Party replicas = cluster.along(shards * tp * apart, copies / shards);
  // Below stage 3, only weights that have changed are gathered.
  double changed = stored > 0 && layout.zero < 3 ? trained / stored : 1;
  upkeep.gather += time(Collective::ALL_GATHER, sharers, sent * changed);
  upkeep.reduce += time(Collective::REDUCE_SCATTER, sharers, trained);
  upkeep.reduce += time(Collective::ALL_REDUCE, replicas, trained / slices);

  bool parksState = job.offloads("optimizer");
  upkeep.update += timeUpdate(cluster, trained / slices, parksState);
  bool hasCopy = sent < stored && shards > 1;
  if (!job.offloads("parameters"))
    upkeep.bytes += layout.zero == 3 ? stored / slices
                    : hasCopy        ? sent + (parksState ? 0 : stored / slices)
                                     : stored;
  upkeep.bytes += parksState ? 0 : 3 * trained / slices;
  if (copies > 1 &&
      (layout.pp > 1 || (layout.zero < 2 && layout.microBatches > 1)))
    upkeep.bytes += trained;
}

/// Of computation with communication beside it.
double overlap(double seconds, const Trip &trip) {
  return std::max(seconds + trip.taken, trip.seconds);
}

} // namespace

Sketcher::Filling Sketcher::fill(const Layout &layout) {
  // Once a pipeline is full, further micro-batches change neither figure.
  int64_t count = std::min(layout.microBatches, int64_t{3} * layout.pp);
  auto [entry, first] =
      fillings.try_emplace({layout.schedule, layout.pp, count});
  if (first) {
    int stages = countStages(layout.schedule, layout.pp);
    std::vector<StageCosts> costs(stages);
    Simulation simulation =
        simulateWorkAlone(makeSchedule(layout.schedule, layout.pp,
                                       static_cast<int>(count), costs),
                          costs);
    const RankUsage &fullest =
        *std::ranges::max_element(simulation.ranks, {}, &RankUsage::peakBytes);
    entry->second = {(simulation.duration / fullest.busy - 1) *
                         static_cast<double>(count),
                     static_cast<double>(fullest.peakBytes) / stages};
  }
  Filling filling = entry->second;
  if (layout.schedule == ScheduleKind::GPipe)
    filling.held = static_cast<double>(layout.microBatches) / layout.pp;
  return filling;
}

Sketch Sketcher::draw(const Layout &layout, const Profile &profile) {
  const Cluster &cluster = job.cluster;
  Upkeep upkeep;
  addUpkeep(job, layout, profile.dense, 1, upkeep);
  addUpkeep(job, layout, profile.experts, layout.split.ep, upkeep);
  // A layer's own collectives queue behind those of buckets, and it waits.
  double busy =
      profile.travelling / (profile.forward + profile.backward + 1e-9);
  for (Trip *trip : {&upkeep.gather, &upkeep.reduce})
    trip->taken += std::min(2 * busy, 0.5) * (trip->seconds - trip->taken);
  int stages = layout.pp > 1 ? countStages(layout.schedule, layout.pp) : 1;
  double forward = profile.forward / layout.pp;
  double backward = profile.backward / layout.pp;
  auto count = static_cast<double>(layout.microBatches);

  // A step pays for these once, unless it does for each micro-batch.
  Trip beside = layout.zero == 3 ? upkeep.gather : Trip();
  double gathering = overlap(forward, upkeep.gather) - forward;
  double plain = overlap(backward, beside);
  double reducing = overlap(backward, beside += upkeep.reduce) - plain;
  double each = forward + plain;
  each += layout.zero == 3 ? std::exchange(gathering, 0) : 0;
  Filling filling;
  double seconds = 0;
  if (layout.pp == 1) {
    each += layout.zero >= 2 ? std::exchange(reducing, 0) : 0;
    seconds = count * each + gathering + reducing;
  } else {
    filling = fill(layout);
    Trip send = cluster.time(
        Collective::SEND_NEXT,
        cluster.along(cluster.ranks / layout.pp, layout.pp), profile.handed);
    double sends = 2.0 * (stages - 1) / layout.pp;
    each = overlap(each, {2 * sends * send.seconds, sends * send.taken});
    seconds = (count + filling.idle) * each + layout.pp * gathering +
              2 * (stages - 1) * send.seconds + upkeep.reduce.seconds;
  }
  // Weight gradients that wait keep gradients of about half the frame's size.
  constexpr double withGradients = 1.5;
  double saved = job.offloads("activations") ? 0 : profile.saved;
  if (layout.pp > 1)
    saved = (saved + stages * profile.handed) *
            (splitsBackward(layout.schedule) ? withGradients : 1);
  return {seconds + upkeep.update, upkeep.bytes,
          saved * filling.held + profile.working +
              (layout.zero == 3 ? 2 * profile.largestGather : 0)};
}

} // namespace dsx
