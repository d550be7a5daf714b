// The placed ops of the forward stand in a line, and a cut is the position of
// the first op after it. Between two matmuls that use weights, the position
// that sends least is a candidate; dynamic programming picks among those.

#include "passes/pipeline/StepGraph.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/Support/Error.h"

#include <numeric>

using namespace mlir;

namespace dsx {
namespace {

using Cuts = SmallVector<size_t>;

bool isWithin(StringRef path, StringRef module) {
  return path.consume_front(module) && (path.empty() || path.front() == '.');
}

int64_t findStage(ArrayRef<size_t> cuts, size_t position) {
  return llvm::upper_bound(cuts, position) - cuts.begin();
}

class Line {
public:
  Line(const StepGraph &graph, const CostModel &costs) : graph(graph) {
    for (Operation *op : graph.forward) {
      if (isa<InputOp, OutputOp, AssignOp>(op))
        continue;
      positions[op] = ops.size();
      ops.push_back(op);
    }
    barred.resize(ops.size() + 1);
    attachPorts();
    measure(costs);
    for (Operation *op : graph.forward)
      for (Value need : graph.getNeeds(op))
        if (auto weight = need.getDefiningOp<WeightOp>())
          uses.push_back({positions[op], weight.getTargetAttr(), isHeavy(op)});
    llvm::sort(uses, [](const WeightUse &lhs, const WeightUse &rhs) {
      return lhs.position < rhs.position;
    });
  }

  /// The best position in each gap between uses of weights, or the last such.
  Cuts listCandidates(bool onlyHeavy) const {
    Cuts candidates;
    std::optional<size_t> previous;
    for (const WeightUse &use : uses) {
      if (onlyHeavy && !use.heavy)
        continue;
      std::optional<size_t> best;
      for (size_t cut = previous.value_or(use.position) + 1;
           cut <= use.position; ++cut)
        if (!barred[cut] && (!best || rate(cut) <= rate(*best)))
          best = cut;
      if (best)
        candidates.push_back(*best);
      previous = use.position;
    }
    return candidates;
  }

  /// The cuts that balance the stages best. With holders, those that follow
  /// them most closely, even if a stage is left empty.
  Cuts balance(Cuts candidates, const Staging &staging) const {
    bool follows = !staging.holders.empty();
    candidates.insert(candidates.begin(), 0);
    candidates.push_back(ops.size());
    size_t count = candidates.size();
    constexpr double never = std::numeric_limits<double>::infinity();
    // The least cost of the stages so far, if they end at each candidate.
    std::vector<double> least(count, never);
    least.front() = 0;
    std::vector<std::vector<size_t>> starts;
    for (int64_t stage = 0; stage < staging.count; ++stage) {
      std::vector<double> misfits = sumMisfits(stage, staging);
      SharedUses shared = listSharedUses(stage, staging);
      std::vector<double> next(count, never);
      starts.emplace_back(count);
      for (size_t end = 0; end < count; ++end) {
        for (size_t start = 0; start < end + follows; ++start) {
          size_t from = candidates[start], to = candidates[end];
          double cost =
              least[start] + (misfits[to] - misfits[from]) +
              countUnused(shared, from, to) * getEmptyPenalty(staging) +
              (from == to ? getEmptyPenalty(staging) : weigh(from, to));
          if (cost < next[end])
            std::tie(next[end], starts.back()[end]) = std::pair(cost, start);
        }
      }
      least = std::move(next);
    }
    Cuts cuts(staging.count - 1);
    for (size_t stage = cuts.size(), end = count - 1; stage > 0; --stage) {
      end = starts[stage][end];
      cuts[stage - 1] = candidates[end];
    }
    return cuts;
  }

  /// The cuts before the named modules, or why there are none.
  llvm::Expected<Cuts> findNamed(ArrayRef<std::string> names) const {
    Cuts cuts;
    for (const std::string &name : names) {
      size_t cut = llvm::find_if(ops,
                                 [&](Operation *op) {
                                   return isWithin(getModulePath(op), name);
                                 }) -
                   ops.begin();
      StringRef problem;
      if (cut == ops.size())
        problem = "which is not a module that computes anything in this call; "
                  "use names from model.named_modules()";
      else if (cut <= (cuts.empty() ? 0 : cuts.back()))
        problem = "which would leave the stage before it empty; name modules "
                  "in the order they run, and not the first";
      else if (barred[cut])
        problem = "but it lies among experts, or a buffer is read before it "
                  "and written after it; cut elsewhere";
      if (!problem.empty())
        return llvm::createStringError("cut_at names `" + name + "`, " +
                                       problem);
      cuts.push_back(cut);
    }
    return cuts;
  }

  void chooseHolders(ArrayRef<size_t> cuts, Staging &staging) const {
    for (const WeightUse &use : uses) {
      Staging::Stages &stages = staging.holders[use.parameter];
      if (int64_t stage = findStage(cuts, use.position);
          !llvm::is_contained(stages, stage))
        stages.push_back(stage);
    }
  }

  bool fitsHolders(ArrayRef<size_t> cuts, const Staging &staging) const {
    return llvm::all_of(uses, [&](const WeightUse &use) {
      return llvm::is_contained(staging.getHolders(use.parameter),
                                findStage(cuts, use.position));
    });
  }

  void place(ArrayRef<size_t> cuts, Staging &staging) const {
    for (auto [op, position] : positions)
      staging.stageOf[op] = findStage(cuts, position);
  }

private:
  struct WeightUse {
    size_t position;
    FlatSymbolRefAttr parameter;
    bool heavy;
  };

  /// The positions at which each weight is used.
  using SharedUses = llvm::MapVector<Attribute, SmallVector<size_t>>;

  /// Of the weights that `stage` holds, and another stage too.
  SharedUses listSharedUses(int64_t stage, const Staging &staging) const {
    SharedUses shared;
    if (staging.holders.empty())
      return shared;
    for (const WeightUse &use : uses)
      if (const Staging::Stages &stages = staging.getHolders(use.parameter);
          stages.size() > 1 && llvm::is_contained(stages, stage))
        shared[use.parameter].push_back(use.position);
    return shared;
  }

  /// A holder is to use its weight at any sizes. Data ranks with batches of
  /// different sizes would otherwise not gather the same buckets.
  static double countUnused(const SharedUses &shared, size_t from, size_t to) {
    return static_cast<double>(llvm::count_if(shared, [&](const auto &weight) {
      return llvm::lower_bound(weight.second, from) ==
             llvm::lower_bound(weight.second, to);
    }));
  }

  /// The position of the last value that `op` needs, if it needs any.
  std::optional<size_t> findReady(Operation *op) const {
    std::optional<size_t> ready;
    for (Value need : graph.getNeeds(op))
      if (auto found = positions.find(need.getDefiningOp());
          found != positions.end())
        ready = std::max(ready.value_or(0), found->second);
    return ready;
  }

  /// An output leaves from the stage that computes it. An input that is written
  /// is read and written by one stage, which so sees the micro-batches in turn.
  void attachPorts() {
    size_t last = std::max<size_t>(ops.size(), 1) - 1;
    DenseMap<Attribute, size_t> firstUses;
    auto ports =
        llvm::filter_to_vector(graph.forward, llvm::IsaPred<InputOp, AssignOp>);
    for (Operation *op : ports) {
      size_t &first =
          firstUses.try_emplace(op->getAttr("index"), last).first->second;
      if (isa<AssignOp>(op))
        first = std::min(first, findReady(op).value_or(last));
      else
        for (Operation *user : graph.getUsers(op->getResult(0)))
          first = std::min(first, positions.lookup_or(user, last));
    }
    for (Operation *op : ports)
      positions[op] = firstUses[op->getAttr("index")];
    for (Operation *op : ports)
      for (size_t cut = findReady(op).value_or(0); cut > positions[op]; --cut)
        barred[cut] = true;
    for (Operation *op : graph.forward) {
      size_t position = findReady(op).value_or(last);
      if (isa<OutputOp>(op))
        positions[op] = position;
    }
  }

  void measure(const CostModel &costs) {
    // A backward does a matmul for each factor that is trained, and about
    // twice the rest.
    times.push_back(0);
    for (Operation *op : ops) {
      auto trained =
          llvm::count_if(op->getOperands().take_front(2),
                         [&](Value v) { return graph.isTrained(v); });
      int64_t repeats = isHeavy(op) || !trained ? 1 + trained : 3;
      times.push_back(times.back() + costs.getTime(op) * repeats);
    }
    sendTimes.resize(ops.size() + 1);
    for (auto [op, position] : positions) {
      for (Value result : op->getResults()) {
        size_t lastUse = position;
        for (Operation *user : graph.getUsers(result))
          lastUse = std::max(lastUse, positions.lookup(user));
        if (lastUse == position)
          continue;
        // Only the stage that measures a size knows it.
        if (typeOf(result).findMeasured())
          for (size_t cut = position + 1; cut <= lastUse; ++cut)
            barred[cut] = true;
        int64_t time =
            costs.getSendTime(result) * (graph.isTrained(result) ? 2 : 1);
        sendTimes[position + 1] += time;
        sendTimes[lastUse + 1] -= time;
      }
    }
    std::partial_sum(sendTimes.begin(), sendTimes.end(), sendTimes.begin());
    chargeOutputs(costs);
    longest = static_cast<double>(times.back() + 1 +
                                  2 * *llvm::max_element(sendTimes));
  }

  /// Nothing crosses between the children of an eager parent in the graph that
  /// joins them, but their outputs go to all stages.
  void chargeOutputs(const CostModel &costs) {
    std::vector<int64_t> leaving(sendTimes.size());
    for (Operation *op : graph.forward)
      if (auto output = dyn_cast<OutputOp>(op); output && !ops.empty())
        leaving[positions[op] + 1] +=
            costs.getSendTime(output.getValue()) *
            (graph.isTrained(output.getValue()) ? 2 : 1);
    for (size_t cut = 1; cut < ops.size(); ++cut)
      if (sendTimes[cut] == 0)
        sendTimes[cut] = leaving[cut];
  }

  /// Of cuts that send as much, the one between the largest modules is best.
  std::pair<int64_t, size_t> rate(size_t cut) const {
    StringRef before = getModulePath(ops[cut - 1]);
    StringRef after = getModulePath(ops[cut]);
    size_t common = std::ranges::mismatch(before, after).in1 - before.begin();
    return {sendTimes[cut],
            before.take_front(common).count('.') + (before == after)};
  }

  /// At most 1. A high power lets the slowest stage decide, and still evens out
  /// the others.
  double weigh(size_t from, size_t to) const {
    double share = static_cast<double>(times[to] - times[from] +
                                       sendTimes[from] + sendTimes[to]) /
                   longest;
    return share * share * share * share;
  }

  /// Worse than any imbalance, and better than sending a weight.
  static double getEmptyPenalty(const Staging &staging) {
    return static_cast<double>(staging.count + 1);
  }

  /// For each position, the penalty if all ops before it were in `stage`. A
  /// weight can be sent from an earlier stage, but not from a later one.
  std::vector<double> sumMisfits(int64_t stage, const Staging &staging) const {
    std::vector<double> sums(ops.size() + 2);
    double sent =
        getEmptyPenalty(staging) * static_cast<double>(staging.count + 1);
    for (const WeightUse &use : uses) {
      if (staging.holders.empty())
        break;
      int64_t holder = staging.findHolder(use.parameter, stage);
      if (holder != stage)
        sums[use.position + 1] +=
            holder < stage ? sent : sent * static_cast<double>(uses.size() + 1);
    }
    std::partial_sum(sums.begin(), sums.end(), sums.begin());
    return sums;
  }

  const StepGraph &graph;
  SmallVector<Operation *> ops;
  /// Inputs, outputs and assigns share the position of another op.
  DenseMap<Operation *, size_t> positions;
  SmallVector<WeightUse> uses;
  /// For each cut: whether it is forbidden, the time of the ops before it, and
  /// that of the messages across it.
  std::vector<bool> barred;
  std::vector<int64_t> times, sendTimes;
  double longest = 1;
};

FailureOr<Cuts> chooseCuts(ModuleOp module, const Line &line,
                           ArrayRef<std::string> cutAt,
                           const Staging &staging) {
  auto fail = [&] { return emitError(UnknownLoc::get(module.getContext())); };
  if (cutAt.empty()) {
    Cuts candidates = line.listCandidates(/*onlyHeavy=*/true);
    if (std::ssize(candidates) + 1 >= staging.count)
      return line.balance(candidates, staging);
    return fail() << "the pipeline has " << staging.count
                  << " stages, but this model can be cut into at most "
                  << candidates.size() + 1
                  << ": each needs a layer with weights of its own. Use a "
                     "smaller pp, or a schedule with one stage a rank";
  }
  if (std::ssize(cutAt) + 1 != staging.count)
    return fail() << "the pipeline has " << staging.count
                  << " stages, so cut_at must name " << staging.count - 1
                  << " modules, not " << cutAt.size();
  llvm::Expected<Cuts> named = line.findNamed(cutAt);
  if (!named)
    return fail() << llvm::toString(named.takeError());
  return *named;
}

/// One that this call does not use goes with the one declared before it.
void holdUnused(ModuleOp module, Staging &staging) {
  int64_t stage = 0;
  for (ParameterOp parameter : module.getOps<ParameterOp>()) {
    Staging::Stages &stages =
        staging.holders[FlatSymbolRefAttr::get(parameter)];
    if (stages.empty())
      stages.push_back(stage);
    stage = stages.front();
  }
}

} // namespace

StringRef getModulePath(Operation *op) {
  auto named = dyn_cast<NameLoc>(op->getLoc());
  return named ? named.getName().getValue() : "";
}

LogicalResult placeForward(ModuleOp module, const StepGraph &graph,
                           const CostModel &costs, ArrayRef<std::string> cutAt,
                           Staging &staging) {
  Line line(graph, costs);
  if (staging.holders.empty()) {
    FailureOr<Cuts> cuts = chooseCuts(module, line, cutAt, staging);
    if (failed(cuts))
      return failure();
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): `failed` checks it.
    line.chooseHolders(*cuts, staging);
    holdUnused(module, staging);
  }
  // The first compile takes this path too, so that a later one of the same
  // graph, which knows only the holders, arrives at the same stages.
  std::optional<Cuts> named =
      llvm::expectedToStdOptional(line.findNamed(cutAt));
  if (named && std::ssize(*named) + 1 == staging.count &&
      line.fitsHolders(*named, staging))
    line.place(*named, staging);
  else
    line.place(line.balance(line.listCandidates(/*onlyHeavy=*/false), staging),
               staging);
  return success();
}

} // namespace dsx
