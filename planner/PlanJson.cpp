// Seconds and bytes throughout.

#include "planner/Planner.h"
#include "runtime/program/ArenaPlanner.h"
#include "runtime/program/Json.h"
#include "runtime/program/ModuleUsage.h"
#include "runtime/program/Names.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/JSON.h"

#include <numeric>
#include <set>

using namespace llvm;

namespace dsx {
namespace {

using json::Array;
using json::Object;

/// A name in a model may be any bytes.
std::string toText(StringRef name) { return json::fixUTF8(name); }

Object describe(const Cluster &cluster) {
  return Object{{"name", toText(cluster.name)},
                {"target", cluster.target},
                {"ranks", cluster.ranks},
                {"ranks_per_host", cluster.hostRanks},
                {"memory", cluster.memory}};
}

Object describe(const MemoryUsage &memory) {
  return Object{{"weights", memory.weights},
                {"gradients", memory.state - memory.weights - memory.moments},
                {"optimizer", memory.moments},
                {"activations", memory.saved},
                {"temporaries", memory.temporaries + memory.passing},
                {"total", memory.total()}};
}

Object describe(const TimeBreakdown &spent) {
  return Object{{"products", spent.matmuls},
                {"fp8_products", spent.fp8Matmuls},
                {"attention", spent.attention},
                {"other_kernels", spent.kernels},
                {"beside_communication", spent.sharing},
                {"waiting", spent.waiting},
                {"update", spent.update},
                {"idle", spent.idle}};
}

/// The type that most of the model's arithmetic would have without fp8.
double findPeakRate(const Job &job, const Prediction &prediction) {
  SizedProgram sized(*prediction.program, prediction.symbols);
  std::array<double, 4> flops{};
  for (const proto::Function &function : prediction.program->functions())
    for (const proto::Instruction &instruction : function.instructions()) {
      OpCost cost = sized.countOpCost(function, instruction);
      bool isFp8 = cost.operands == OpCost::Operands::Fp8;
      flops[static_cast<size_t>(isFp8 ? OpCost::Operands::Bf16
                                      : cost.operands)] += cost.flops;
    }
  return job.cluster.peak[std::ranges::max_element(flops) - flops.begin()];
}

/// A budget may do so unasked.
Array listOffloaded(const proto::Program &program) {
  std::set<std::string> parts;
  for (const proto::Function &function : program.functions())
    for (const proto::Binding &binding : function.bindings())
      if (binding.offloaded() && binding.role() == proto::Binding::ACTIVATIONS)
        parts.insert("activations");
  for (const proto::Bucket &bucket : program.interface().buckets())
    for (int role : bucket.offloaded())
      if (role != proto::Binding::WEIGHTS)
        parts.insert(role == proto::Binding::GRADIENTS ? "optimizer"
                                                       : "parameters");
  return Array(parts);
}

Object describe(const Plans &plans, const Prediction &prediction) {
  const Job &job = plans.job;
  const Forecast &forecast = prediction.forecast;
  Object traffic;
  for (const Forecast::Place &place : forecast.places)
    for (const auto &[axis, bytes] : place.spent.traffic)
      traffic[axis] = std::max(traffic.getNumber(axis).value_or(0), bytes);
  Array mesh;
  for (const proto::MeshAxis &axis : prediction.program->interface().mesh())
    if (axis.among().empty() && axis.parts().empty())
      mesh.push_back(Array{axis.name(), axis.ranks()});
  Array remarks;
  for (const std::string &remark : prediction.program->interface().remarks())
    remarks.push_back(toText(remark));
  double rowRate = static_cast<double>(job.globalBatch) / forecast.seconds;
  double most = findPeakRate(job, prediction) *
                static_cast<double>(job.cluster.ranks) * forecast.seconds;
  return Object{
      {"options", cantFail(json::parse(printOptionsJson(prediction.options)))},
      {"mesh", std::move(mesh)},
      {"data_ranks", prediction.config.dp},
      {"micro_batch", prediction.config.rows},
      {"micro_batches", prediction.config.microBatches},
      {"step_time", forecast.seconds},
      {"close_to_fastest", prediction.isClose},
      {"rows_per_second", rowRate},
      {"tokens_per_second", rowRate * static_cast<double>(plans.tokens)},
      {"utilisation", plans.flops / most},
      {"time", describe(forecast.findBusiest().spent)},
      {"memory", describe(forecast.findPeak())},
      {"fits", forecast.findPeak().total() <= job.budget},
      {"recomputed_flops",
       countRecomputedFlops(*prediction.program, prediction.symbols)},
      {"offloaded", listOffloaded(*prediction.program)},
      {"traffic", std::move(traffic)},
      {"remarks", std::move(remarks)}};
}

/// The path up to its first number, as "model.layers.3".
StringRef findLayer(StringRef path) {
  for (StringRef part : split(path, '.'))
    if (!part.empty() && all_of(part, isDigit))
      return path.take_front(part.end() - path.begin());
  return path;
}

/// The compute stream, with each layer's instructions as one span. Waiting is a
/// span without a name, where it is long enough to see.
Array listWork(const FunctionTime &timing) {
  constexpr double shortest = 0.001;
  Array spans;
  std::optional<std::string> current;
  for (auto [index, begin, end] : timing.work) {
    const proto::Instruction &instruction =
        timing.function->instructions(index);
    bool isShort = end - begin < shortest * timing.seconds;
    bool waits = instruction.has_wait() || instruction.has_collective();
    std::string name =
        waits ? "" : nameModule(findLayer(instruction.module()).str());
    if (current && (name == current || (waits && isShort)))
      (*spans.back().getAsArray())[1] = end;
    else
      spans.push_back(Array{begin, end, toText(current.emplace(name))});
  }
  return spans;
}

Array listTransfers(const SizedProgram &sized, const FunctionTime &timing) {
  const proto::Function &function = *timing.function;
  Array spans;
  for (auto [index, begin, end] : timing.transfers) {
    const proto::Instruction &instruction = function.instructions(index);
    spans.push_back(Array{
        begin, end, toText(describeAction(function, instruction)),
        sized.program.interface().mesh(instruction.collective().axis()).name(),
        sized.countCollectiveBytes(function, instruction),
        toText(instruction.source())});
  }
  return spans;
}

/// The most that is live in the arena, in each of some equal parts of the time.
Array sampleArena(const SizedProgram &sized, const FunctionTime &timing) {
  constexpr size_t parts = 96;
  std::vector<int64_t> live(timing.function->instructions_size() + 1);
  for (auto [bytes, first, last] :
       findLifetimes(*timing.function, sized.sizes)) {
    if (first < 0)
      continue;
    live[first] += bytes;
    live[last + 1] -= bytes;
  }
  std::partial_sum(live.begin(), live.end(), live.begin());
  auto locate = [&](double time) {
    return time < timing.seconds
               ? static_cast<size_t>(time / timing.seconds * parts)
               : parts - 1;
  };
  std::vector<int64_t> samples(parts);
  for (auto [index, begin, end] : timing.work)
    for (size_t part = locate(begin); part <= locate(end); ++part)
      samples[part] = std::max(samples[part], live[index]);
  return Array(samples);
}

Object describe(const Forecast &forecast, const Forecast::Place &place) {
  Array calls;
  std::vector<double> counts(forecast.functions.size());
  for (auto [function, microBatch, begin, end, saved] : place.calls) {
    calls.push_back(Array{function, microBatch, begin, end, saved});
    ++counts[function];
  }
  std::map<std::string, double> seconds;
  for (auto [timing, count] : zip(forecast.functions, counts))
    if (count > 0)
      for (auto [index, begin, end] : timing.work)
        seconds[timing.function->instructions(index).module()] +=
            count * (end - begin);
  Object modules;
  for (const auto &[path, sum] : seconds)
    modules[toText(nameModule(path))] = sum;
  return Object{{"calls", std::move(calls)},
                {"module_times", std::move(modules)},
                {"time", describe(place.spent)},
                {"memory", describe(place.memory)},
                {"passing", place.memory.passing}};
}

Object describeDetails(const Prediction &prediction) {
  SizedProgram sized(*prediction.program, prediction.symbols);
  const Forecast &forecast = prediction.forecast;
  Array functions, places, usage;
  for (const FunctionTime &timing : forecast.functions)
    functions.push_back(Object{{"name", timing.function->name()},
                               {"seconds", timing.seconds},
                               {"work", listWork(timing)},
                               {"transfers", listTransfers(sized, timing)},
                               {"arena", sampleArena(sized, timing)}});
  for (const Forecast::Place &place : forecast.places)
    places.push_back(describe(forecast, place));
  for (const std::string &line : tabulateModuleUsage(sized))
    usage.push_back(toText(line));
  return Object{{"functions", std::move(functions)},
                {"places", std::move(places)},
                {"update_begin", forecast.updateBegin},
                {"usage", std::move(usage)}};
}

} // namespace

void printCluster(const Cluster &cluster, raw_ostream &out) {
  Object shown = describe(cluster);
  shown["rates"] = cantFail(json::parse(printOptionsJson(cluster.getRates())));
  out << json::Value(std::move(shown)) << "\n";
}

void printPlans(const Plans &plans, raw_ostream &out) {
  Array parallelConfigs;
  for (const Prediction &prediction : plans.predictions)
    parallelConfigs.push_back(describe(plans, prediction));
  Object all{{"cluster", describe(plans.job.cluster)},
             {"parameters", plans.parameters},
             {"tokens", plans.tokens},
             {"global_batch", plans.job.globalBatch},
             {"memory_budget", plans.job.budget},
             {"flops", plans.flops},
             {"error", kForecastError},
             {"layouts", std::move(parallelConfigs)},
             {"would_fit", Array(plans.advice)}};
  if (!plans.advice.empty() || plans.predictions.empty())
    all["shortage"] = describeShortage(plans);
  if (!plans.predictions.empty())
    all["details"] = describeDetails(plans.predictions.front());
  out << json::Value(std::move(all)) << "\n";
}

} // namespace dsx
