// Flags fill the same Options message as Python's keywords do.

#include "tools/dsx-opt/Flags.h"

#include "options/Checks.h"
#include "options/Fields.h"
#include "runtime/program/Error.h"
#include "runtime/program/Json.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/CommandLine.h"

#include <list>

namespace dsx {
namespace {

namespace cl = llvm::cl;

cl::OptionCategory category("dsx options");

enum class Stage : uint8_t { One = 1, Two, Three };
cl::list<Stage>
    stages(cl::desc("ZeRO stage:"), cl::cat(category),
           cl::values(clEnumValN(Stage::One, "zero1", "--zero=1"),
                      clEnumValN(Stage::Two, "zero2", "--zero=2"),
                      clEnumValN(Stage::Three, "zero3", "--zero=3")));
cl::opt<std::string>
    json("options", cl::cat(category),
         cl::desc("The Options message as JSON; other flags override it"));
cl::opt<std::string>
    dumpDir("dump-dir", cl::cat(category),
            cl::desc("Write the IR after each phase to this folder"));

struct Flag {
  explicit Flag(const Field *field)
      : field(field), name(llvm::join(llvm::split(field->name(), '_'), "-")),
        help(describeField(field)),
        values(llvm::StringRef(name), cl::desc(help), cl::cat(category),
               isSwitch() ? cl::ValueOptional : cl::ValueRequired) {}

  bool isSwitch() const { return field->type() == Field::TYPE_BOOL; }

  void fill(proto::Options &options) const {
    std::string text =
        field->is_repeated() ? llvm::join(values, ",") : *(values.end() - 1);
    if (!parseField(isSwitch() && text.empty() ? "true" : text, field, options))
      fail("--", name, " takes a value of type ", field->type_name(), ", not `",
           text, "`");
  }

  const Field *field;
  std::string name, help;
  cl::list<std::string> values;
};

std::list<Flag> flags;

} // namespace

void registerOptionFlags() {
  for (const Field *field : listFields())
    if (getAbout(field).has_help())
      flags.emplace_back(field);
}

proto::Options readOptionFlags() {
  proto::Options options =
      json.empty() ? proto::Options() : parseOptionsJson(json);
  if (!llvm::all_equal(stages))
    fail("give one of --zero1, --zero2 and --zero3");
  if (!stages.empty())
    options.set_zero(static_cast<int>(stages.front()));
  for (const Flag &flag : flags)
    if (!flag.values.empty())
      flag.fill(options);
  return options;
}

void completeOptions(proto::Options &options) {
  if (!options.has_dp())
    options.set_dp(std::max(options.ep(), options.zero() ? 2 : 1));
  if (std::optional<std::string> error = findOptionsError(options))
    fail(*error);
}

std::string getDumpDir() { return dumpDir; }

bool hasOptionFlags() {
  return llvm::any_of(cl::getRegisteredOptions(), [](const auto &entry) {
    return entry.second->getNumOccurrences() > 0 &&
           llvm::is_contained(entry.second->Categories, &category);
  });
}

} // namespace dsx
