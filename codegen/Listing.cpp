// The text of --emit=listing and --emit=report.

#include "codegen/Listing.h"

#include "codegen/Totals.h"
#include "dialect/Size.h"
#include "runtime/program/MemoryUsage.h"
#include "runtime/program/ModuleUsage.h"
#include "runtime/program/Names.h"
#include "runtime/program/Units.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringRef.h"
#include "llvm/Support/FormatVariadic.h"

#include <map>

namespace dsx {
namespace {

std::string lower(const std::string &name) {
  return llvm::StringRef(name).lower();
}

Size decodeSize(const proto::Program &program, int64_t index) {
  const proto::Size &size = program.sizes(static_cast<int>(index));
  if (size.kind() == proto::Size::CONSTANT)
    return size.lhs();
  if (size.kind() == proto::Size::SYMBOL)
    return Size::symbol(size.lhs());
  if (size.kind() == proto::Size::PLACE)
    return Size::place(
        program.interface().mesh(static_cast<int>(size.lhs())).name());
  if (size.kind() == proto::Size::MEASURED)
    return Size::measured(size.lhs(), 0);
  Size lhs = decodeSize(program, size.lhs());
  Size rhs = decodeSize(program, size.rhs());
  switch (size.kind()) {
  case proto::Size::ADD:
    return lhs + rhs;
  case proto::Size::MUL:
    return lhs * rhs;
  case proto::Size::FLOOR_DIV:
    return Size::apply(Size::Kind::FloorDiv, lhs, rhs);
  case proto::Size::MOD:
    return Size::apply(Size::Kind::Mod, lhs, rhs);
  case proto::Size::MIN:
    return Size::apply(Size::Kind::Min, lhs, rhs);
  default:
    return Size::apply(Size::Kind::Max, lhs, rhs);
  }
}

/// Names views. Offsets in the activation buffer are long sums, so they are
/// numbered.
class ViewNames {
public:
  explicit ViewNames(const proto::Program &program) : program(program) {}

  std::string get(const proto::Function &function, int index) {
    const proto::View &view = function.views(index);
    const proto::Buffer &buffer = function.buffers(view.buffer());
    std::string name = (buffer.has_literal() ? "literal" : "t") +
                       std::to_string(view.buffer());
    if (buffer.has_binding()) {
      const proto::Binding &binding = function.bindings(buffer.binding());
      if (binding.role() == proto::Binding::ACTIVATIONS) {
        auto place =
            places.try_emplace({binding.index(), view.offset()}, places.size())
                .first;
        return "saved." + std::to_string(place->second);
      }
      name = lower(proto::Binding::Role_Name(binding.role())) +
             std::to_string(binding.index());
    }
    Size offset = decodeSize(program, view.offset());
    return offset == 0 ? name : name + "+(" + offset.str() + ")";
  }

private:
  const proto::Program &program;
  std::map<std::pair<int32_t, int32_t>, size_t> places;
};

/// The condition and the source, which end an instruction's line.
void printOrigin(const proto::Function &function,
                 const proto::Instruction &instruction,
                 llvm::raw_ostream &out) {
  if (instruction.has_when())
    out << " if "
        << lower(proto::Condition::Kind_Name(
               function.conditions(instruction.when()).kind()));
  if (!instruction.source().empty())
    out << "  // " << instruction.source();
  out << "\n";
}

void printCollective(const SizedProgram &sized, const proto::Function &function,
                     const proto::Instruction &instruction,
                     llvm::raw_ostream &out) {
  // In the order of proto::Collective::Kind.
  constexpr const char *ncclCalls[] = {"ncclAllGather",
                                       "ncclReduceScatter",
                                       "ncclAllReduce",
                                       "ncclBroadcast",
                                       "ncclSend and ncclRecv, all to all,",
                                       "ncclSend and ncclRecv"};
  const proto::Program &program = sized.program;
  const proto::Collective &collective = instruction.collective();
  bool scatters = collective.kind() == proto::Collective::REDUCE_SCATTER;
  const proto::View &whole =
      function.views(scatters ? instruction.inputs(0) : instruction.outputs(0));
  Size elements = 1;
  for (int size : whole.sizes())
    elements = elements * decodeSize(program, size);
  out << (program.chip().empty() ? nameAction(instruction)
                                 : ncclCalls[collective.kind()])
      << " of " << collective.label() << ", "
      << lower(proto::ElementType_Name(whole.type())) << "[" << elements.str()
      << "] ("
      << formatBytes(static_cast<double>(
             sized.countCollectiveBytes(function, instruction)))
      << "), over " << program.interface().mesh(collective.axis()).name();
}

void printSchedules(const proto::Program &program,
                    std::span<const int64_t> symbols, llvm::raw_ostream &out) {
  const proto::Interface &interface = program.interface();
  if (interface.schedules().empty())
    return;
  out << "\nPipeline, as simulated. F is a forward, B a backward and W weight "
         "gradients,\nsmall in a rank's second stage; a dot is idle time.\n";
  for (auto [rank, schedule] : llvm::enumerate(interface.schedules()))
    out << llvm::formatv("  rank {0,2} {1}\n", rank, schedule.timeline());
  bool accumulates = llvm::any_of(
      interface.schedules(0).steps(),
      [](const proto::Schedule::Step &step) { return step.micro_batch() > 0; });
  std::vector<MemoryUsage> usages =
      countMemoryUsage(program, symbols, accumulates);
  for (auto [rank, schedule] : llvm::enumerate(interface.schedules()))
    out << llvm::formatv("  rank {0,2} idle {1,2}%, peak {2}, {3}\n", rank,
                         schedule.idle_percent(),
                         formatBytes(static_cast<double>(usages[rank].total())),
                         schedule.stages());
}

void printUsage(const SizedProgram &sized, std::span<const int64_t> symbols,
                llvm::raw_ostream &out) {
  out << "\nModules, on a rank that holds them, for one micro-batch";
  for (int index = 0; index < sized.program.symbols(); ++index)
    out << (index ? ", s" : " of s") << index << "=" << symbols[index];
  out << ":\n";
  for (const std::string &line : tabulateModuleUsage(sized))
    out << "  " << line << "\n";
}

} // namespace

void printReport(const proto::Program &program,
                 std::span<const int64_t> symbols, llvm::raw_ostream &out) {
  SizedProgram sized(program, symbols);
  out << "Target: "
      << (program.chip().empty() ? "cpu" : "cuda:" + program.chip())
      << "\nMesh:";
  for (const proto::MeshAxis &axis : program.interface().mesh())
    if (axis.among().empty() && axis.parts().empty())
      out << " " << axis.name() << " = " << axis.ranks() << ",";
  out << (program.interface().mesh().empty()
              ? " one rank\n"
              : " with one program for all ranks\n");
  printSchedules(program, symbols, out);
  printUsage(sized, symbols, out);
  printTotals(sized, out);
  for (const proto::Function &function : program.functions()) {
    for (bool communicates : {false, true}) {
      auto listed = llvm::make_filter_range(
          llvm::enumerate(function.instructions()), [&](const auto &entry) {
            return entry.value().has_collective() == communicates;
          });
      if (!listed.empty())
        out << "\n"
            << function.name()
            << (function.has_pipeline_rank()
                    ? " on rank " + std::to_string(function.pipeline_rank())
                    : "")
            << ", " << (communicates ? "communication" : "compute")
            << " stream:\n";
      for (auto [index, instruction] : listed) {
        out << "  #" << index << " ";
        if (communicates)
          printCollective(sized, function, instruction, out);
        else
          out << nameAction(instruction);
        if (int threads = instruction.launch().threads())
          out << "<<<" << decodeSize(program, instruction.launch().work()).str()
              << ", " << threads << ">>>";
        printOrigin(function, instruction, out);
      }
    }
  }
}

void printListing(const proto::Program &program, llvm::raw_ostream &out) {
  ViewNames names(program);
  for (const proto::Function &function : program.functions()) {
    out << function.name() << ":\n";
    auto printViews = [&](const auto &views) {
      const char *separator = " ";
      for (int view : views)
        out << std::exchange(separator, ", ") << names.get(function, view);
    };
    for (auto [index, instruction] : llvm::enumerate(function.instructions())) {
      out << "  #" << index << " " << nameAction(instruction);
      printViews(instruction.inputs());
      out << (instruction.outputs().empty() ? "" : " ->");
      printViews(instruction.outputs());
      printOrigin(function, instruction, out);
    }
  }
}

} // namespace dsx
