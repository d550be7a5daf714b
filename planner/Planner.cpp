// Sketches pick a few finalists, and each of those is compiled whole. So every
// figure that is reported belongs to a real program.

#include "planner/Planner.h"

#include "options/Checks.h"
#include "planner/Candidates.h"
#include "planner/Outline.h"
#include "runtime/program/Error.h"
#include "runtime/program/Names.h"
#include "runtime/program/Units.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/ThreadPool.h"

using namespace mlir;

namespace dsx {
namespace {

constexpr int64_t defaultTokens = 2048;

void setDefaults(proto::Options &given) {
  given.set_zero(given.zero());
  given.set_pp(given.pp());
  given.set_tp(given.tp());
  given.set_sp(given.sp());
  given.set_ep(given.ep());
  if (given.pp() > 1)
    given.set_schedule(std::string(given.schedule()));
  if (given.sp() > 1)
    given.set_sp_mode(std::string(given.sp_mode()));
}

/// Finds what is wrong with the options whatever else is chosen.
void checkGiven(const Request &request) {
  const Cluster &cluster = request.cluster;
  proto::Options options = request.options;
  if (options.has_target() && options.target() != cluster.target)
    fail("the target is ", options.target(), ", but that of the cluster ",
         cluster.name, " is ", cluster.target, "; use a cluster that matches");
  int64_t team = int64_t{std::max(options.pp(), 1)} *
                 std::max(options.tp(), 1) * std::max(options.sp(), 1);
  int64_t dp = options.has_dp() ? options.dp() : 0;
  if (cluster.ranks % team != 0 ||
      (dp && (request.searches ? cluster.ranks % (team * dp) != 0
                               : cluster.ranks != team * dp)))
    fail(dp ? "dp x " : "", "pp x sp x tp is ", team * (dp ? dp : 1),
         ", which does not fit the ", cluster.ranks, " ranks of the cluster");
  options.set_dp(static_cast<int32_t>(dp ? dp : cluster.ranks / team));
  options.set_target(cluster.target);
  if (options.microbatches() > 0)
    options.clear_microbatches();
  if (request.searches) {
    // These are enough for any option that depends on them.
    if (!options.has_pp() &&
        (options.has_schedule() || !options.cut_at().empty()))
      options.set_pp(2);
    if (!options.has_sp() && options.has_sp_mode())
      options.set_sp(2);
    if (!options.has_zero() &&
        (options.has_shard_size() || options.has_compress_weights() ||
         options.host_copy()))
      options.set_zero(3);
  }
  if (std::optional<std::string> error = findOptionsError(options))
    fail(*error);
}

Job makeJob(const Request &request, const Model &model) {
  Job job;
  job.cluster = request.cluster;
  proto::Options &given = job.given = request.options;
  given.set_target(job.cluster.target);
  job.budget = parseByteSize(given.memory_budget())
                   .value_or(roundBudget(job.cluster.memory));
  job.microBatches = given.microbatches();
  job.rowSymbol = model.rowSymbol;
  job.rows = model.rowSymbol ? request.rows : model.fixedRows;
  if (request.rows && request.rows != job.rows)
    fail("the model was captured for batches of just ", job.rows,
         " rows; leave the micro-batch out");
  std::vector<int64_t> hints = getBatchSizes(given);
  for (int index = 0; index < model.symbols; ++index)
    job.symbols.push_back(request.tokens              ? request.tokens
                          : index < std::ssize(hints) ? hints[index]
                                                      : defaultTokens);
  job.globalBatch = request.globalBatch
                        ? request.globalBatch
                        : job.cluster.ranks * std::max<int64_t>(job.rows, 1);
  if (job.rows > job.globalBatch)
    fail("a micro-batch of ", job.rows,
         " rows is more than the global batch of ", job.globalBatch);
  given.clear_microbatches();
  given.clear_batch_sizes();
  if (!request.searches) {
    setDefaults(given);
    if (given.zero() && !given.has_shard_size())
      given.set_shard_size(static_cast<int32_t>(job.cluster.ranks / given.pp() /
                                                given.sp() / given.tp()));
  }
  return job;
}

Prediction judge(const Job &job, const Model &model,
                 const ParallelConfig &config, bool pinned) {
  Prediction prediction;
  prediction.config = config;
  prediction.options = makeOptions(job, config, /*pinned=*/false);
  prediction.pinned = pinned;
  prediction.program = std::make_unique<proto::Program>(
      model.compile(Model::Extent::Whole, makeOptions(job, config, pinned)));
  prediction.symbols =
      completeSymbols(*prediction.program, job.getSymbols(config.rows));
  prediction.forecast =
      forecastStep(*prediction.program, prediction.symbols, job.cluster,
                   static_cast<int>(config.microBatches), config.schedule);
  return prediction;
}

[[noreturn]] void failWithoutConfig(const Job &job, const std::string &why) {
  if (!why.empty())
    fail(why);
  fail("no layout of ", job.cluster.ranks, " ranks shares out a global batch ",
       "of ", job.globalBatch, " rows",
       job.rows ? concat(" in micro-batches of ", job.rows) : "",
       " as asked; each data rank needs a micro-batch, so use a larger batch ",
       "or fewer ranks");
}

class Search {
public:
  Search(const Job &job, Profiles &profiles)
      : job(job), model(profiles.model),
        candidates(job, profiles, listRecomputeLevels(job)),
        wanted(std::clamp<size_t>(compileBudget / (model.ops + 1), fewest,
                                  most)) {}

  std::vector<Prediction> run() {
    for (size_t tried = 0; predictions.size() < wanted && tried < 3 * wanted;) {
      // Where compiles are cheap, the first of them may be long shots.
      constexpr double daring = 0.85;
      candidates.optimism = wanted > fewest && tried < wanted ? daring : 1;
      std::vector<Candidate> round = pick(wanted - predictions.size());
      if (round.empty())
        break;
      tried += round.size();
      compile(round);
    }
    if (predictions.empty() && candidates.leanest)
      tryLeanest(candidates.leanest->config);
    if (predictions.empty() && !outgrown &&
        (!candidates.leanest || !failure.empty()))
      failWithoutConfig(job, failure.empty() ? candidates.problem : failure);
    rank();
    trySimpler();
    // The fastest stays, to show what simplicity costs.
    auto best =
        std::ranges::min_element(predictions, {}, [](const Prediction &p) {
          return p.forecast.seconds;
        });
    if (best - predictions.begin() >= static_cast<ptrdiff_t>(shown))
      std::swap(*best, predictions[shown - 1]);
    predictions.resize(std::min(predictions.size(), shown));
    return std::move(predictions);
  }

private:
  /// In ops compiled, and then in finalists.
  static constexpr size_t compileBudget = 60000, fewest = 4, most = 12,
                          shown = 5;

  using Mesh = std::pair<Splitting, int>;
  using Variant = std::pair<int, ScheduleKind>;

  /// Finalists differ in their mesh, and where many are affordable also in
  /// their ZeRO stage or schedule.
  bool isNew(const ParallelConfig &config) {
    const std::set<Variant> &variants = taken[{config.split, config.pp}];
    bool hasOneMesh =
        job.given.has_pp() && job.given.has_tp() && job.given.has_sp();
    return variants.size() < (hasOneMesh ? wanted : (wanted - 1) / 3) &&
           !variants.contains({config.zero, config.schedule});
  }

  std::vector<Candidate> pick(size_t count) {
    constexpr double hopeless = 2;
    std::vector<Candidate> round;
    while (round.size() < count) {
      double best =
          round.empty() ? fastest : std::min(fastest, round[0].sketch.seconds);
      std::optional<Candidate> next = candidates.next(
          [&](const ParallelConfig &config) { return isNew(config); },
          hopeless * best);
      if (!next)
        break;
      const ParallelConfig &config = round.emplace_back(*next).config;
      taken[{config.split, config.pp}].emplace(config.zero, config.schedule);
    }
    return round;
  }

  void rank() {
    double least = INFINITY;
    for (const Prediction &each : predictions)
      least = std::min(least, each.forecast.seconds);
    for (Prediction &each : predictions)
      each.isClose = each.forecast.seconds <= least * (1 + kForecastError);
    std::ranges::sort(predictions, {}, [](const Prediction &each) {
      return std::pair(each.isClose ? each.config.countComplications()
                                    : INT_MAX,
                       each.forecast.seconds);
    });
  }

  /// Finalists were picked for their speed, so a simpler configuration that is
  /// as good as the first may be missing.
  void trySimpler() {
    constexpr int mostTries = 2;
    candidates.recallSpares();
    for (int tried = 0; tried < mostTries && !predictions.empty(); ++tried) {
      int complications = predictions.front().config.countComplications();
      if (complications == 0)
        return;
      std::optional<Candidate> next = candidates.next(
          [&](const ParallelConfig &config) {
            return config.countComplications() < complications;
          },
          fastest * (1 + 2 * kForecastError));
      if (!next)
        return;
      compile({*next});
      rank();
    }
  }

  /// A budget that was given is met as dsx.compile would, which may offload.
  void tryLeanest(ParallelConfig config) {
    if (job.given.has_memory_budget())
      config.recomputeLevel = listRecomputeLevels(job).back();
    try {
      Prediction prediction =
          judge(job, model, config, !job.given.has_memory_budget());
      if (prediction.forecast.findPeak().total() <= job.budget)
        predictions.push_back(std::move(prediction));
    } catch (const Error &) {
      // It is over the budget.
      return;
    }
  }

  void compile(const std::vector<Candidate> &round) {
    std::vector<std::variant<std::string, Prediction>> results(round.size());
    // Each of a large model's compiles takes hundreds of megabytes.
    constexpr unsigned mostThreads = 2;
    llvm::DefaultThreadPool pool(llvm::hardware_concurrency(mostThreads));
    for (size_t index = 0; index < round.size(); ++index)
      pool.async([&, index] {
        try {
          results[index] = judge(job, model, round[index].config, true);
        } catch (const Error &error) {
          results[index] = error.what();
        }
      });
    pool.wait();
    for (auto [candidate, result] : llvm::zip(round, results)) {
      auto *prediction = std::get_if<Prediction>(&result);
      const ParallelConfig &config = candidate.config;
      if (!prediction) {
        failure = failure.empty() ? std::get<std::string>(result) : failure;
      } else if (int64_t bytes = prediction->forecast.findPeak().total();
                 bytes > job.budget) {
        outgrown = true;
        taken[{config.split, config.pp}].erase({config.zero, config.schedule});
        candidates.refuse(candidate, static_cast<double>(bytes));
      } else {
        fastest = std::min(fastest, candidate.sketch.seconds);
        predictions.push_back(std::move(*prediction));
      }
    }
  }

  const Job &job;
  const Model &model;
  Candidates candidates;
  size_t wanted;
  std::map<Mesh, std::set<Variant>> taken;
  std::vector<Prediction> predictions;
  /// The sketched time of the best prediction.
  double fastest = INFINITY;
  /// Why the first finalist that did not compile failed.
  std::string failure;
  bool outgrown = false;
};

/// Only the size of its micro-batches is left to choose.
Prediction judgeGiven(const Job &job, Profiles &profiles) {
  std::vector<RecomputeLevel> recomputeLevels = listRecomputeLevels(job);
  if (!job.given.has_memory_budget())
    recomputeLevels.resize(1);
  Candidates candidates(job, profiles, recomputeLevels);
  auto judgeExactly = [&](const ParallelConfig &config) {
    try {
      return judge(job, profiles.model, config, /*pinned=*/false);
    } catch (const Error &) {
      // A budget that no plan meets is an error. Any other comes again.
      return judge(job, profiles.model, config, /*pinned=*/true);
    }
  };
  std::optional<Prediction> prediction;
  while (std::optional<Candidate> next = candidates.next()) {
    prediction = judgeExactly(next->config);
    int64_t bytes = prediction->forecast.findPeak().total();
    if (bytes <= job.budget)
      break;
    candidates.refuse(*next, static_cast<double>(bytes));
  }
  if (prediction)
    return std::move(*prediction);
  if (!candidates.leanest)
    failWithoutConfig(job, candidates.problem);
  return judgeExactly(candidates.leanest->config);
}

} // namespace

Plans plan(ModuleOp module, const Request &request) {
  checkGiven(request);
  Model model(module, request.options, request.lossOnly, request.dumpDir);
  Plans plans;
  const Job &job = plans.job = makeJob(request, model);
  plans.parameters = model.parameters;
  for (auto [index, size] : llvm::enumerate(job.symbols))
    if (!plans.tokens && static_cast<int64_t>(index) != job.rowSymbol)
      plans.tokens = size;
  if (request.tokens && !plans.tokens)
    fail("the model's rows have no length that could be ", request.tokens,
         " tokens; leave the tokens out");

  Profiles profiles(model);
  Job plain = job;
  plain.given.set_recompute("none");
  int64_t rows = std::max<int64_t>(job.rows, 1);
  plans.flops = profiles.get(plain, {}, {}, rows).flops *
                static_cast<double>(job.globalBatch) /
                static_cast<double>(rows);
  if (request.searches)
    plans.predictions = Search(job, profiles).run();
  else
    plans.predictions.push_back(judgeGiven(job, profiles));
  if (!plans.predictions.empty() && !request.dumpDir.empty())
    model.compile(Model::Extent::Whole,
                  makeOptions(job, plans.predictions.front().config,
                              plans.predictions.front().pinned),
                  request.dumpDir);
  if (plans.predictions.empty() ||
      plans.predictions.front().forecast.findPeak().total() > job.budget)
    plans.advice = advise(job, profiles);
  return plans;
}

std::string describeShortage(const Plans &plans) {
  return concat(
      plans.predictions.empty() ? "no layout fits" : "it does not fit", " in ",
      formatBytes(static_cast<double>(plans.job.budget)), " for each of ",
      plans.job.cluster.ranks,
      " ranks. Any of these should: ", llvm::join(plans.advice, "; "));
}

} // namespace dsx
