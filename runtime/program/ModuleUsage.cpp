// Charges each instruction to the module that it comes from.

#include "runtime/program/ModuleUsage.h"

#include "runtime/program/Error.h"
#include "runtime/program/MemoryUsage.h"
#include "runtime/program/Names.h"
#include "runtime/program/Sizes.h"
#include "runtime/program/Units.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <map>
#include <set>

namespace dsx {
namespace {

/// Rows by path, in the order that they were first asked for.
class Rows {
public:
  ModuleUsage &operator[](const std::string &path) {
    auto [entry, first] = numbers.try_emplace(path, rows.size());
    if (first)
      rows.push_back({path});
    return rows[entry->second];
  }

  std::vector<ModuleUsage> rows;

private:
  std::map<std::string, size_t> numbers;
};

void add(ModuleUsage &sum, const ModuleUsage &term) {
  sum.parameters = addSizes(sum.parameters, term.parameters);
  sum.flops += term.flops;
  sum.state = addSizes(sum.state, term.state);
  sum.saved = addSizes(sum.saved, term.saved);
}

std::string hideNumbers(const std::string &path) {
  std::string folded;
  std::istringstream parts(path);
  for (std::string part; std::getline(parts, part, '.');) {
    bool isNumber = part.find_first_not_of("0123456789") == std::string::npos;
    folded += (folded.empty() ? "" : ".") + (isNumber ? "*" : part);
  }
  return folded;
}

std::string formatCount(double count) {
  for (const char *unit : {"", " k", " M", " G", " T"}) {
    if (count < 1000)
      return concat(std::setprecision(4), count, unit);
    count /= 1000;
  }
  return concat(std::setprecision(4), count, " P");
}

void chargeFunction(const SizedProgram &sized, const proto::Function &function,
                    Rows &rows) {
  std::set<std::pair<int, int64_t>> written;
  for (const proto::Instruction &instruction : function.instructions()) {
    // A gather of weights runs ahead of its module.
    if (instruction.has_collective() &&
        instruction.collective().label().starts_with("bucket"))
      continue;
    ModuleUsage &row = rows[instruction.module()];
    row.flops += sized.countOpCost(function, instruction).flops;
    for (int index : instruction.outputs()) {
      const proto::View &view = function.views(index);
      const proto::Buffer &buffer = function.buffers(view.buffer());
      if (!buffer.has_binding())
        continue;
      const proto::Binding &binding = function.bindings(buffer.binding());
      if (binding.role() == proto::Binding::ACTIVATIONS &&
          !binding.offloaded() &&
          written.emplace(view.buffer(), sized.sizes[view.offset()]).second)
        row.saved = addSizes(row.saved, sized.countBytes(view));
    }
  }
}

} // namespace

/// The module that a parameter of this name belongs to.
static std::string findOwner(const std::string &parameter) {
  size_t dot = parameter.rfind('.');
  return dot == std::string::npos ? "" : parameter.substr(0, dot);
}

std::vector<ModuleUsage> countModuleUsage(const SizedProgram &sized) {
  Rows rows;
  for (const proto::Function &function : sized.program.functions())
    if (!function.name().starts_with("output") && function.name() != "targets")
      chargeFunction(sized, function, rows);
  const proto::Interface &interface = sized.program.interface();
  for (const proto::Bucket &bucket : interface.buckets()) {
    double perElement =
        static_cast<double>(countBucket(interface, bucket).state) /
        static_cast<double>(std::max<int64_t>(bucket.elements(), 1));
    for (const proto::Bucket::Member &member : bucket.members()) {
      ModuleUsage &row = rows[findOwner(member.name())];
      row.parameters = addSizes(row.parameters, member.elements());
      row.state = addSizes(
          row.state,
          std::llround(perElement * static_cast<double>(member.elements())));
    }
  }
  std::erase_if(rows.rows, [](const ModuleUsage &row) {
    return !row.parameters && row.flops == 0 && !row.saved;
  });
  return std::move(rows.rows);
}

std::vector<std::string> tabulateModuleUsage(const SizedProgram &sized) {
  constexpr size_t kMostRows = 64;
  std::vector<ModuleUsage> usage = countModuleUsage(sized);
  Rows table;
  ModuleUsage total{"total"};
  for (const ModuleUsage &row : usage) {
    add(table[usage.size() > kMostRows ? hideNumbers(row.path) : row.path],
        row);
    add(total, row);
  }
  table.rows.push_back(total);
  int width = 8;
  for (const ModuleUsage &row : table.rows)
    width = std::max(width, static_cast<int>(row.path.size()));
  auto format = [&](const std::string &name, const auto &...cells) {
    return concat(std::left, std::setw(width), name,
                  concat(std::setw(12), cells)...);
  };
  std::vector<std::string> lines{
      format("module", "parameters", "FLOPs", "state", "saved")};
  for (const ModuleUsage &row : table.rows)
    lines.push_back(format(
        nameModule(row.path), formatCount(static_cast<double>(row.parameters)),
        formatCount(row.flops), formatBytes(static_cast<double>(row.state)),
        formatBytes(static_cast<double>(row.saved))));
  return lines;
}

} // namespace dsx
