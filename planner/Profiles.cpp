// The sampled model is compiled at ZeRO-1 and timed in a micro-batch that is
// neither first nor last, where no weight or gradient travels.

#include "planner/Profiles.h"

#include "planner/Forecast.h"
#include "planner/Outline.h"
#include "runtime/program/Error.h"
#include "runtime/program/ModuleUsage.h"
#include "runtime/program/Sizes.h"

namespace dsx {
namespace {

/// Of a job's options, those that change what a layer computes.
proto::Options keepForLayers(const proto::Options &given) {
  proto::Options kept;
  kept.set_target(given.target());
  if (given.has_precision())
    kept.set_precision(given.precision());
  if (given.has_cotangents())
    *kept.mutable_cotangents() = given.cotangents();
  if (given.recompute() == "none")
    kept.set_recompute("none");
  kept.set_optimizer(given.optimizer());
  kept.set_document_length(given.document_length());
  kept.set_defer_logits(given.defer_logits());
  kept.set_fixed_sizes(given.fixed_sizes());
  kept.set_fp8_matmul(given.fp8_matmul());
  kept.set_reproducible(given.reproducible());
  kept.set_background_transport(given.background_transport());
  return kept;
}

void addTimes(const SizedProgram &sized, const Cluster &cluster,
              const Copies &copies, Profile &profile) {
  for (const proto::Function &function : sized.program.functions()) {
    if (function.name() != "forward" && function.name() != "backward")
      continue;
    double &sum =
        function.name() == "forward" ? profile.forward : profile.backward;
    FunctionTime timing = timeFunction(
        sized, function, cluster, {.reducing = false, .hasDeferred = true});
    for (auto [events, total] : {std::pair{&timing.work, &sum},
                                 {&timing.transfers, &profile.travelling}})
      for (auto [index, begin, end] : *events)
        *total +=
            (end - begin) * copies.count(function.instructions(index).module());
  }
}

void addWeights(const proto::Interface &interface, const Copies &copies,
                Profile &profile) {
  for (const proto::Bucket &bucket : interface.buckets()) {
    auto stored = static_cast<double>(getElementBytes(bucket.type()));
    auto sent = static_cast<double>(getElementBytes(
        bucket.has_copy_type() ? bucket.copy_type() : bucket.type()));
    double moments =
        static_cast<double>(bucket.trained() ? countMoments(bucket) : 0) /
        static_cast<double>(std::max<int64_t>(bucket.elements(), 1));
    profile.largestGather = std::max(
        profile.largestGather, sent * static_cast<double>(bucket.elements()));
    for (const proto::Bucket::Member &member : bucket.members()) {
      bool isExpert = llvm::any_of(member.splits(), [&](const auto &split) {
        return interface.mesh(split.axis()).name() == expertAxis;
      });
      Profile::Weights &sum = isExpert ? profile.experts : profile.dense;
      double count = copies.count(member.name());
      double elements = count * static_cast<double>(member.elements());
      sum.stored += stored * elements;
      sum.trained += bucket.trained() ? stored * elements : 0;
      sum.moments += moments * elements;
      sum.sent += sent * elements;
      sum.tensors += bucket.has_axis() ? count : 0;
    }
  }
}

} // namespace

const proto::Program &Profiles::compile(const Job &job,
                                        const ParallelConfig &config) {
  // Only a batch of several rows can be halved to hide tp's collectives.
  auto [entry, first] =
      programs.try_emplace({config.split, config.recomputeLevel,
                            config.split.tp > 1 && config.rows > 1,
                            job.given.recompute() == "none"});
  if (first) {
    Job plain = job;
    plain.given = keepForLayers(job.given);
    proto::Options options = makeOptions(plain, config, /*pinned=*/true);
    options.clear_host_ranks();
    try {
      entry->second = model.compile(Model::Extent::Sampled, options);
    } catch (const Error &error) {
      entry->second = error.what();
    }
  }
  if (auto *error = std::get_if<std::string>(&entry->second))
    fail(*error);
  return std::get<proto::Program>(entry->second);
}

const Profile &Profiles::get(const Job &job, Splitting split,
                             RecomputeLevel recomputeLevel, int64_t rows) {
  int dp = 2 * split.ep;
  const proto::Program &program =
      compile(job, {split, 1, dp, 1, dp, ScheduleKind::OneFOneB, recomputeLevel,
                    rows, 2});
  std::vector<int64_t> symbols = completeSymbols(program, job.getSymbols(rows));
  auto [entry, first] = profiles.try_emplace({&program, symbols});
  Profile &profile = entry->second;
  if (!first)
    return profile;
  SizedProgram sized(program, symbols);
  addTimes(sized, job.cluster, model.copies, profile);
  addWeights(program.interface(), model.copies, profile);
  for (const ModuleUsage &usage : countModuleUsage(sized)) {
    double count = model.copies.count(usage.path);
    profile.flops += count * usage.flops;
    profile.saved += count * static_cast<double>(usage.saved);
  }
  MemoryUsage memory =
      countMemoryUsage(program, symbols, /*accumulates=*/false).front();
  profile.working = static_cast<double>(memory.temporaries + memory.passing);
  profile.handed = static_cast<double>(model.countHandedBytes(symbols)) /
                   (split.tp * split.sp);
  return profile;
}

} // namespace dsx
