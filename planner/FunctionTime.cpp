// A rank has three clocks: for its computation, for its collectives, which run
// one after the other, and for moves to and from offloaded memory.

#include "planner/FunctionTime.h"

namespace dsx {
namespace {

class Timer {
public:
  Timer(const SizedProgram &sized, const proto::Function &function,
        const Cluster &cluster, Facts facts)
      : sized(sized), function(function), cluster(cluster),
        rates(cluster.getRates()), facts(facts),
        ends(function.instructions_size()) {}

  FunctionTime run() {
    result.function = &function;
    for (int index = 0; index < function.instructions_size(); ++index) {
      const proto::Instruction &instruction = function.instructions(index);
      if (instruction.has_when() && !holds(instruction.when()))
        continue;
      double begin = clock;
      if (instruction.has_collective())
        communicate(instruction, index);
      else if (instruction.has_move())
        move(instruction, index);
      else if (instruction.has_wait())
        spend(result.spent.waiting,
              std::max(ends[instruction.wait().instruction()] - clock, 0.0));
      else
        compute(instruction);
      result.work.push_back({index, begin, clock});
    }
    result.seconds = clock;
    return std::move(result);
  }

private:
  bool holds(int condition) const {
    switch (function.conditions(condition).kind()) {
    case proto::Condition::REDUCING:
      return facts.reducing;
    case proto::Condition::DEFERRING:
      return !facts.reducing;
    case proto::Condition::HAS_DEFERRED:
      return facts.hasDeferred;
    case proto::Condition::HAS_GRADIENTS:
      return facts.hasGradients;
    default:
      return facts.stale;
    }
  }

  void spend(double &account, double seconds) {
    account += seconds;
    clock += seconds;
  }

  double countOutput(const proto::Instruction &instruction) const {
    return static_cast<double>(
        sized.countBytes(function.views(instruction.outputs(0))));
  }

  void communicate(const proto::Instruction &instruction, int index) {
    const proto::Interface &interface = sized.program.interface();
    const proto::Collective &collective = instruction.collective();
    Party party = cluster.findParty(interface, collective.axis());
    double &linkClock =
        linkClocks[cluster.streams > 1 && party.inHost < party.ranks];
    Trip trip = cluster.time(
        collective.kind(), party,
        static_cast<double>(sized.countCollectiveBytes(function, instruction)));
    double begin = std::max(linkClock, clock);
    ends[index] = linkClock = begin + trip.seconds;
    result.transfers.push_back({index, begin, linkClock});
    result.spent.traffic[interface.mesh(collective.axis()).name()] +=
        trip.bytesSent;
    spend(result.spent.sharing, trip.taken);
  }

  void move(const proto::Instruction &instruction, int index) {
    ends[index] = moveClock =
        std::max(moveClock, clock) +
        countOutput(instruction) / cluster.offloadBandwidth;
  }

  void compute(const proto::Instruction &instruction) {
    Effort effort = sized.countEffort(function, instruction);
    if (const proto::Copy &copy = instruction.copy();
        copy.has_add_when() && holds(copy.add_when()))
      effort.bytes = instruction.inputs().empty()
                         ? 0
                         : effort.bytes + countOutput(instruction);
    Spending &spent = result.spent;
    bool isFp8 = effort.operands == Effort::Operands::Fp8;
    spend(effort.kind == Effort::Kind::Other       ? spent.kernels
          : effort.kind == Effort::Kind::Attention ? spent.attention
          : isFp8                                  ? spent.fp8Products
                                                   : spent.products,
          rates.getTime(effort));
  }

  const SizedProgram &sized;
  const proto::Function &function;
  const Cluster &cluster;
  Rates rates;
  Facts facts;
  double clock = 0, moveClock = 0;
  std::array<double, 2> linkClocks{};
  /// Of each collective and move.
  std::vector<double> ends;
  FunctionTime result;
};

} // namespace

void Spending::add(const Spending &other) {
  for (auto part :
       {&Spending::products, &Spending::fp8Products, &Spending::attention,
        &Spending::kernels, &Spending::sharing, &Spending::waiting,
        &Spending::update, &Spending::idle})
    this->*part += other.*part;
  for (const auto &[axis, bytes] : other.traffic)
    traffic[axis] += bytes;
}

FunctionTime timeFunction(const SizedProgram &sized,
                          const proto::Function &function,
                          const Cluster &cluster, Facts facts) {
  return Timer(sized, function, cluster, facts).run();
}

} // namespace dsx
