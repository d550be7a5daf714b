// A rank has three clocks: for its computation, for its collectives, which run
// one after the other, and for moves to and from offloaded memory.

#include "planner/Forecast.h"

#include "runtime/program/Streams.h"

namespace dsx {
namespace {

class Timer {
public:
  Timer(const SizedProgram &sized, const proto::Function &function,
        const Cluster &cluster, Facts facts)
      : sized(sized), function(function), cluster(cluster),
        call(sized.program, function, facts),
        ends(function.instructions_size()) {}

  FunctionTime run() {
    result.function = &function;
    for (int index = 0; index < function.instructions_size(); ++index) {
      const proto::Instruction &instruction = function.instructions(index);
      if (!call.runs(instruction))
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
    CommGroup group = cluster.findCommGroup(interface, collective.axis());
    // Another stream gains only where it has another link too.
    const std::string &axis = interface.mesh(collective.axis()).name();
    bool hasOwnStream =
        cluster.streams > 1 ||
        (cluster.isGpu() && findStream(axis) != Stream::Buckets);
    double &linkClock =
        linkClocks[hasOwnStream && group.inHost == group.ranks &&
                   cluster.ranks > cluster.hostRanks];
    CommCost comm = cluster.time(
        collective.kind(), group,
        static_cast<double>(sized.countCollectiveBytes(function, instruction)));
    double begin = std::max(linkClock, clock);
    ends[index] = linkClock = begin + comm.seconds;
    result.transfers.push_back({index, begin, linkClock});
    result.spent.traffic[axis] += comm.bytesSent;
    spend(result.spent.sharing, comm.taken);
  }

  void move(const proto::Instruction &instruction, int index) {
    ends[index] = moveClock =
        std::max(moveClock, clock) +
        countOutput(instruction) / cluster.offloadBandwidth;
  }

  void compute(const proto::Instruction &instruction) {
    OpCost cost = sized.countOpCost(function, instruction);
    if (const proto::Copy &copy = instruction.copy();
        copy.has_add_when() && call.holds(copy.add_when()))
      cost.bytes = instruction.inputs().empty()
                       ? 0
                       : cost.bytes + countOutput(instruction);
    TimeBreakdown &spent = result.spent;
    bool isFp8 = cost.operands == OpCost::Operands::Fp8;
    spend(cost.kind == OpCost::Kind::Other       ? spent.kernels
          : cost.kind == OpCost::Kind::Attention ? spent.attention
          : isFp8                                ? spent.fp8Matmuls
                                                 : spent.matmuls,
          cluster.time(cost));
  }

  const SizedProgram &sized;
  const proto::Function &function;
  const Cluster &cluster;
  AssumedCall call;
  double clock = 0, moveClock = 0;
  std::array<double, 2> linkClocks{};
  /// Of each collective and move.
  std::vector<double> ends;
  FunctionTime result;
};

} // namespace

void TimeBreakdown::add(const TimeBreakdown &other) {
  for (auto part : {&TimeBreakdown::matmuls, &TimeBreakdown::fp8Matmuls,
                    &TimeBreakdown::attention, &TimeBreakdown::kernels,
                    &TimeBreakdown::sharing, &TimeBreakdown::waiting,
                    &TimeBreakdown::update, &TimeBreakdown::idle})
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
