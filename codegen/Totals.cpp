// Counts a step of one micro-batch, right after an update by dsx.optim.

#include "codegen/Totals.h"

#include "runtime/program/Facts.h"
#include "runtime/program/GroupedMatmul.h"
#include "runtime/program/Program.pb.h"
#include "runtime/program/Units.h"

#include "llvm/Support/FormatVariadic.h"

#include <set>

namespace dsx {
namespace {

struct Totals {
  int64_t launches = 0, waits = 0, collectives = 0;
  double moved = 0, sent = 0;
};

/// Whether the host reads its counts, to give each expert a call of its own.
bool loopsOverExperts(const SizedProgram &sized,
                      const proto::Function &function,
                      const proto::Instruction &instruction) {
  proto::Experts::Kind kind = instruction.experts().kind();
  if (kind != proto::Experts::GROUPED_MATMUL &&
      kind != proto::Experts::GROUPED_MATMUL_GRAD)
    return false;
  const proto::View &weights = function.views(
      kind == proto::Experts::GROUPED_MATMUL ? instruction.inputs(1)
                                             : instruction.outputs(0));
  auto getSize = [&](int dim) { return sized.sizes[weights.sizes(dim)]; };
  return weights.type() != proto::BF16 ||
         !hasGroupedMatmul(sized.program.chip(), getSize(0), getSize(1),
                           getSize(2));
}

bool hasSegments(const proto::Instruction &instruction) {
  return instruction.attention().has_structure() &&
         instruction.inputs_size() ==
             (instruction.attention().backward() ? 8 : 5);
}

Totals addUp(const SizedProgram &sized, const proto::Function &function) {
  Totals totals;
  std::set<int> structures;
  bool hasRead = false;
  AssumedCall call(sized.program, function, {.stale = true});
  for (const proto::Instruction &instruction : function.instructions()) {
    if (!call.runs(instruction))
      continue;
    // The counts of messages come along with an earlier read, if there is one.
    bool isUneven =
        instruction.has_collective() && instruction.inputs_size() == 3;
    bool reads = instruction.has_measures() || (isUneven && !hasRead);
    hasRead |= reads;
    if (reads || loopsOverExperts(sized, function, instruction))
      ++totals.waits;
    if (hasSegments(instruction) &&
        structures.insert(instruction.attention().structure()).second)
      ++totals.waits;
    if (instruction.has_launch() || instruction.has_copy()) {
      ++totals.launches;
      totals.moved += sized.countOpCost(function, instruction).bytes;
    }
    if (!instruction.has_collective())
      continue;
    const proto::Collective &collective = instruction.collective();
    ++totals.collectives;
    totals.sent +=
        findShareSent(
            collective.kind(),
            sized.program.interface().mesh(collective.axis()).ranks()) *
        static_cast<double>(sized.countCollectiveBytes(function, instruction));
  }
  return totals;
}

} // namespace

void printTotals(const SizedProgram &sized, llvm::raw_ostream &out) {
  constexpr const char *row = "  {0,-16}{1,10}{2,12}{3,12}{4,13}{5,12}\n";
  out << "\nTotals of a rank. Launches and bytes moved are those of generated "
         "kernels and copies:\n"
      << llvm::formatv(row, "function", "launches", "moved", "host waits",
                       "collectives", "sent");
  for (const proto::Function &function : sized.program.functions()) {
    Totals totals = addUp(sized, function);
    out << llvm::formatv(row, function.name(), totals.launches,
                         formatBytes(totals.moved),
                         sized.program.chip().empty() ? 0 : totals.waits,
                         totals.collectives, formatBytes(totals.sent));
  }
}

} // namespace dsx
