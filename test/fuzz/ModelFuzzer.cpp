// Fuzzes the dialect's parsers, verifiers and printers. Any text must get an
// error or be accepted, and what is accepted must print as text that is too.

#include "dialect/Limits.h"
#include "dialect/Types.h"
#include "test/fuzz/Fuzzer.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Parser/Parser.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using dsx::fuzz::Random;

namespace {

/// Making a context takes longer than most inputs do, but one that is kept
/// holds on to every type and attribute.
MLIRContext &getContext() {
  static std::optional<MLIRContext> context;
  static unsigned uses = 0;
  if (!context || ++uses % 1024 == 0) {
    context.emplace(MLIRContext::Threading::DISABLED);
    context->loadDialect<dsx::DsxDialect>();
    context->printOpOnDiagnostic(false);
  }
  return *context;
}

/// MLIR's generic form lets any op have any attribute. The dialect's does not.
bool hasForeignAttributes(ModuleOp module) {
  return module
      ->walk([](Operation *op) {
        return isa<ModuleOp>(op) || op->getDiscardableAttrDictionary().empty()
                   ? WalkResult::advance()
                   : WalkResult::interrupt();
      })
      .wasInterrupted();
}

/// The module printed, or nothing, with any reason in `errors`.
std::optional<std::string> reprint(const std::string &text,
                                   std::string &errors) {
  MLIRContext &context = getContext();
  ScopedDiagnosticHandler handler(
      &context, [&](Diagnostic &found) { errors += found.str() + "\n"; });
  auto module = parseSourceString<ModuleOp>(text, &context);
  if (!module)
    return std::nullopt;
  std::string printed;
  llvm::raw_string_ostream out(printed);
  module->print(out, OpPrintingFlags().assumeVerified().enableDebugInfo());
  if (hasForeignAttributes(*module))
    return std::nullopt;
  return printed;
}

bool isInWord(char letter) {
  return llvm::isAlnum(letter) || StringRef("_.%@#!").contains(letter);
}

/// The stretches of `text` that an edit can swap and still have it parse.
struct Parts {
  explicit Parts(StringRef text) {
    llvm::SplitString(text, lines, "\n");
    for (StringRef rest = text.drop_until(isInWord); !rest.empty();) {
      StringRef word = rest.take_while(isInWord);
      bool isSize =
          llvm::isDigit(word.front()) ||
          (word.size() == 2 && word[0] == 's' && llvm::isDigit(word[1]));
      (isSize                     ? numbers
       : word.starts_with("%")    ? values
       : word.starts_with("dsx.") ? ops
                                  : words)
          .push_back(word);
      rest = rest.drop_front(word.size()).drop_until(isInWord);
    }
    for (size_t at = 0; at < text.size(); ++at)
      if (text[at] == '[' || text[at] == ',')
        lists.push_back(text.slice(at + 1, text.find_first_of("]>})", at)));
  }

  SmallVector<StringRef> lines, numbers, values, ops, words, lists;
};

std::string editParts(StringRef text, Random &random) {
  Parts parts(text);
  const SmallVector<StringRef> *kinds[] = {
      &parts.lines, &parts.numbers, &parts.numbers, &parts.values,
      &parts.ops,   &parts.words,   &parts.lists};
  const SmallVector<StringRef> &kind = *kinds[random() % std::size(kinds)];
  if (kind.empty())
    return text.str();
  StringRef old = kind[random() % kind.size()];
  std::string other = kind[random() % kind.size()].str();
  if (&kind == &parts.numbers && random() % 2)
    other = std::to_string(dsx::fuzz::drawNumber(random));
  else if (random() % 8 == 0)
    other.clear();
  size_t at = old.data() - text.data();
  // A type that changes in just one place no longer fits its value's uses.
  if (old.empty() || random() % 3)
    return (text.take_front(at) + other + text.drop_front(at + old.size()))
        .str();
  return llvm::join(llvm::split(text, old), other);
}

} // namespace

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  std::string text(dsx::fuzz::view(data, size)), errors;
  // dsx-opt refuses bytecode.
  if (text.starts_with("ML\xefR") || dsx::limits::findExcess(text))
    return 0;
  std::optional<std::string> printed = reprint(text, errors);
  // Multiplied out, a size can have more factors than it was written with.
  if (printed && !reprint(*printed, errors) &&
      !StringRef(errors).contains("passes the limit")) {
    llvm::errs() << *printed << "\nThis does not read back: " << errors;
    std::abort();
  }
  return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room,
                               unsigned seed) {
  Random random(seed);
  if (random() % 3 == 0)
    return LLVMFuzzerMutate(data, size, room);
  return dsx::fuzz::store(editParts(dsx::fuzz::view(data, size), random), data,
                          room);
}
