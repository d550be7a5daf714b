// Times each function once for each set of facts, and then lines the calls up:
// one after the other, or through the simulator of pipelines.

#include "planner/Forecast.h"

#include "passes/pipeline/Schedule.h"
#include "runtime/program/Error.h"
#include "runtime/program/Sizes.h"

namespace dsx {
namespace {

using proto::Binding;

class Forecaster {
public:
  Forecaster(const proto::Program &program, std::span<const int64_t> symbols,
             const Cluster &cluster, int microBatches)
      : sized(program, symbols), interface(program.interface()),
        cluster(cluster), microBatches(microBatches) {
    for (const MemoryUsage &memory :
         countMemoryUsage(program, symbols, microBatches > 1))
      result.places.emplace_back().memory = memory;
    for (const proto::Function &function : program.functions())
      functions[function.name()] = &function;
  }

  Forecast run(ScheduleKind schedule) {
    interface.schedules().empty() ? callInTurn() : callInPipeline(schedule);
    for (Forecast::Place &place : result.places) {
      countSaved(place);
      if (!place.calls.empty())
        result.updateBegin =
            std::max(result.updateBegin, place.calls.back().end);
    }
    result.updateBegin += referenceSeconds;
    for (int rank = 0; Forecast::Place &place : result.places) {
      place.spent.update = timeOwnUpdate(rank++);
      result.seconds =
          std::max(result.seconds, result.updateBegin + place.spent.update);
    }
    for (Forecast::Place &place : result.places) {
      place.spent.idle = result.seconds - place.spent.update;
      for (const Forecast::Call &call : place.calls)
        place.spent.idle -= call.end - call.begin;
      place.spent.idle = std::max(place.spent.idle, 0.0);
    }
    return std::move(result);
  }

private:
  /// Nothing if the program has no such function.
  std::optional<size_t> time(const std::string &name, Facts facts) {
    auto function = functions.find(name);
    if (function == functions.end())
      return std::nullopt;
    auto [entry, first] =
        timed.try_emplace({name, facts}, result.functions.size());
    if (first)
      result.functions.push_back(
          timeFunction(sized, *function->second, cluster, facts));
    return entry->second;
  }

  double getSeconds(const std::string &name, Facts facts) {
    std::optional<size_t> found = time(name, facts);
    return found ? result.functions[*found].seconds : 0;
  }

  /// By default it starts when the rank's last call ends.
  void call(int rank, const std::string &name, Facts facts, int microBatch,
            std::optional<Span> span = std::nullopt) {
    std::optional<size_t> found = time(name, facts);
    if (!found)
      return;
    Forecast::Place &place = result.places[rank];
    const FunctionTime &own = result.functions[*found];
    double now = place.calls.empty() ? 0 : place.calls.back().end;
    auto [begin, end] = span.value_or(Span{now, now + own.seconds});
    place.calls.push_back({*found, microBatch, begin, end});
    place.spent.add(own.spent);
    place.spent.sharing += std::max(end - begin - own.seconds, 0.0);
  }

  void callInTurn() {
    bool defers = interface.keeps_deferred();
    for (int number = 0; number < microBatches; ++number) {
      bool later = number > 0;
      if (interface.extras().reference_model())
        call(0, "forward", {}, number);
      call(0, "forward", {.stale = !later}, number);
      call(0, "backward",
           {.reducing = !defers || number + 1 == microBatches,
            .hasDeferred = defers && later,
            .hasGradients = later && (!defers || interface.mesh().empty())},
           number);
    }
    call(0, "reduce", {}, microBatches - 1);
  }

  /// Of what a function sends from one stage to another.
  CommCost timeSends(const std::string &name, int from, int to) const {
    auto function = functions.find(name);
    if (function == functions.end() || from == to)
      return {};
    int64_t stride = cluster.ranks / interface.schedules_size();
    bool together =
        from * stride / cluster.hostRanks == to * stride / cluster.hostRanks;
    double bytes = 0;
    for (const Binding &binding : function->second->bindings())
      if (binding.role() == Binding::MESSAGE &&
          std::ranges::count(function->second->sends(), binding.index()))
        bytes += static_cast<double>(sized.countBytes(binding));
    return cluster.time(proto::Collective::SEND_NEXT, {2, together ? 2 : 1},
                        bytes);
  }

  void callInPipeline(ScheduleKind kind) {
    constexpr Facts steady{.hasGradients = true};
    constexpr Facts first{.stale = true, .hasGradients = true};
    int ranks = interface.schedules_size();
    std::vector<int> places = placeStages(kind, ranks);
    std::vector<StageCosts> costs;
    bool trains = false;
    for (int stage = 0, last = countStages(kind, ranks) - 1; stage <= last;
         ++stage) {
      std::string forward = concat("forward", stage);
      std::string backward = concat("backward", stage);
      int rank = places[stage];
      CommCost up = timeSends(forward, rank, places[std::min(stage + 1, last)]);
      CommCost down = timeSends(backward, rank, places[std::max(stage - 1, 0)]);
      costs.push_back(
          {getSeconds(forward, steady) + up.taken,
           getSeconds(backward, steady) + down.taken,
           getSeconds(concat("weight_grad", stage), steady),
           std::max(up.seconds, down.seconds),
           getSeconds(forward, first) - getSeconds(forward, steady)});
      result.places[rank].spent.traffic[interface.mesh(0).name()] +=
          microBatches * (up.bytesSent + down.bytesSent);
      trains |= functions.contains(backward);
    }
    Schedule schedule = makeSchedule(kind, ranks, microBatches, costs, trains);
    Simulation simulation = simulate(schedule, costs);
    if (simulation.error)
      fail(*simulation.error);
    if (interface.extras().reference_model())
      referenceSeconds =
          simulate(makeSchedule(kind, ranks, microBatches, costs, false), costs)
              .duration;
    // In the order of Work::Kind.
    constexpr const char *names[] = {"forward", "backward", "backward",
                                     "weight_grad"};
    for (int rank = 0; rank < ranks; ++rank) {
      double delay = 0;
      for (const auto &[action, work] : schedule.steps[rank]) {
        bool isFirst = work.microBatch == 0 && work.kind == Work::Kind::Forward;
        if (action != Step::Kind::Compute)
          continue;
        std::string name =
            concat(names[static_cast<int>(work.kind)], work.stage);
        Facts facts = isFirst ? first : steady;
        facts.finishes = work.stage == 0 && work.kind != Work::Kind::Forward &&
                         work.microBatch + 1 == microBatches;
        // The simulation knows nothing of the reductions in these calls.
        Span span = simulation.spans.at(work);
        span.begin += delay;
        if (facts.finishes)
          delay += getSeconds(name, facts) - getSeconds(name, steady);
        span.end += delay;
        call(rank, name, facts, work.microBatch, span);
      }
      call(rank, concat("reduce", rank),
           {.hasDeferred = true, .finishes = true}, microBatches - 1);
    }
  }

  /// An activation buffer lasts from the first call that binds it to the last.
  void countSaved(Forecast::Place &place) const {
    struct Stay {
      size_t first, last;
      int64_t bytes;
    };
    std::vector<std::vector<const Binding *>> activationBuffers;
    for (const FunctionTime &timing : result.functions) {
      activationBuffers.emplace_back();
      for (const Binding &binding : timing.function->bindings())
        if (binding.role() == Binding::ACTIVATIONS && !binding.offloaded())
          activationBuffers.back().push_back(&binding);
    }
    std::map<std::pair<int, int>, Stay> stays;
    for (size_t index = 0; index < place.calls.size(); ++index)
      for (const Binding *activationBuffer :
           activationBuffers[place.calls[index].function])
        stays
            .try_emplace(
                {activationBuffer->index(), place.calls[index].microBatch},
                Stay{index, index, sized.countBytes(*activationBuffer)})
            .first->second.last = index;
    std::vector<int64_t> changes(place.calls.size() + 1);
    for (const auto &[key, stay] : stays) {
      changes[stay.first] += stay.bytes;
      changes[stay.last + 1] -= stay.bytes;
    }
    int64_t held = 0;
    for (size_t index = 0; Forecast::Call &each : place.calls)
      each.saved = held += changes[index++];
  }

  double timeOwnUpdate(int rank) const {
    double seconds = 0;
    for (const proto::Bucket &bucket : interface.buckets()) {
      if (!bucket.trained() || (!bucket.holders().empty() &&
                                !std::ranges::count(bucket.holders(), rank)))
        continue;
      auto whole = static_cast<double>(bucket.elements() *
                                       getElementBytes(bucket.type()));
      int shards =
          bucket.has_axis() ? interface.mesh(bucket.axis()).ranks() : 1;
      seconds += timeUpdate(
          cluster, whole / shards,
          static_cast<double>(countMoments(bucket)) / shards,
          std::ranges::count(bucket.offloaded(), Binding::GRADIENTS) > 0);
      // Its running sum starts at zero.
      if (bucket.accumulated())
        seconds += cluster.time({.bytes = whole});
    }
    if (seconds == 0)
      return 0;
    // Whole matrices travel beside their iteration.
    if (const auto &extras = interface.extras(); extras.flops() > 0) {
      CommCost comm =
          cluster.time(proto::Collective::ALL_TO_ALL,
                       cluster.along(1, cluster.ranks), extras.traffic());
      double iterating = cluster.time({.kind = OpCost::Kind::Matmul,
                                       .flops = extras.flops(),
                                       .operands = OpCost::Operands::Bf16});
      seconds += std::max(iterating + comm.taken, comm.seconds);
    }
    // The ranks agree on the norm.
    return seconds + cluster
                         .time(proto::Collective::ALL_REDUCE,
                               cluster.along(1, cluster.ranks), sizeof(float))
                         .seconds;
  }

  SizedProgram sized;
  const proto::Interface &interface;
  const Cluster &cluster;
  int microBatches;
  std::map<std::string, const proto::Function *> functions;
  std::map<std::pair<std::string, Facts>, size_t> timed;
  Forecast result;
  /// A reference model's own pass through a pipeline, which counts as idle.
  double referenceSeconds = 0;
};

} // namespace

const Forecast::Place &Forecast::findBusiest() const {
  return *std::ranges::min_element(
      places, {}, [](const Place &place) { return place.spent.idle; });
}

const MemoryUsage &Forecast::findPeak() const {
  return std::ranges::max_element(
             places, {},
             [](const Place &place) { return place.memory.total(); })
      ->memory;
}

double timeUpdate(const Cluster &cluster, double weights, double moments,
                  bool offloaded) {
  // The norm reads the gradients. The step reads those, the weights and the
  // moments, and writes all but the first.
  double traffic = 4 * weights + 2 * moments;
  return std::max(cluster.time({.bytes = traffic}),
                  offloaded ? traffic / cluster.offloadBandwidth : 0);
}

Forecast forecastStep(const proto::Program &program,
                      std::span<const int64_t> symbols, const Cluster &cluster,
                      int microBatches, ScheduleKind schedule) {
  return Forecaster(program, symbols, cluster, microBatches).run(schedule);
}

} // namespace dsx
