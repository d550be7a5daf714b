// Measures a model's text in one pass, knowing only its brackets and aliases.

#include "dialect/Limits.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/FormatVariadic.h"

using llvm::StringRef;

namespace dsx::limits {
namespace {

bool isInName(char letter) {
  return llvm::isAlnum(letter) || letter == '_' || letter == '.' ||
         letter == '$';
}

class Scanner {
public:
  explicit Scanner(StringRef text)
      : text(text), rest(text), bytes(std::ssize(text)) {}

  std::optional<std::string> run() {
    for (skipSpace(); !rest.empty(); skipSpace()) {
      StringRef token = takeToken();
      if (std::optional<std::string> excess = measure(token)) {
        StringRef read = text.take_front(token.data() - text.data());
        return llvm::formatv("{0}:{1}: error: {2}", read.count('\n') + 1,
                             read.size() - read.rfind('\n'), *excess);
      }
    }
    return std::nullopt;
  }

private:
  /// Of an alias, written out.
  struct Extent {
    int64_t bytes = 0;
    int depth = 0;
  };

  void skipSpace() {
    // MLIR takes a zero byte for a space.
    constexpr auto spaces = llvm::StringLiteral::withInnerNUL(" \t\n\r\0");
    for (rest = rest.ltrim(spaces); rest.starts_with("//");
         rest = rest.ltrim(spaces))
      rest = rest.substr(rest.find_first_of("\n\r"));
  }

  StringRef takeToken() {
    char first = rest.front();
    bool hasSigil = StringRef("#!%^").contains(first);
    size_t length = rest.starts_with("->") ? 2 : 1;
    if (first == '"') {
      while (length < rest.size() && rest[length] != '"')
        length += rest[length] == '\\' ? 2 : 1;
      ++length;
    } else if (hasSigil || first == '@' || isInName(first)) {
      while (length < rest.size() &&
             (isInName(rest[length]) || (hasSigil && rest[length] == '-')))
        ++length;
    }
    StringRef token = rest.take_front(length);
    rest = rest.drop_front(token.size());
    return token;
  }

  bool isNext(StringRef start) {
    skipSpace();
    return rest.starts_with(start);
  }

  bool startsOp(StringRef token) {
    return token.front() == '%' || token == "module" ||
           (llvm::isAlpha(token.front()) && token.contains('.')) ||
           (token.front() == '"' && isNext("("));
  }

  /// At `%name#7`, MLIR's parser makes room for 8 results before it knows the
  /// op. Each true result has a type in the text, which so bounds them all.
  bool countResults(StringRef name, StringRef suffix) {
    uint32_t number = 0;
    if (!suffix.consume_front("#") || suffix.consumeInteger(10, number))
      return true;
    uint32_t &highest = highestResults[name];
    results += std::max(number, highest) - highest;
    highest = std::max(number, highest);
    return results <= std::ssize(text);
  }

  std::optional<std::string> measure(StringRef token) {
    // These nest without brackets.
    if ((token == "affine_map" || token == "affine_set") && isNext("<"))
      return llvm::formatv("a dsx model holds no {0}; remove it", token);
    // MLIR's parser crashes on an array of `index`, which an alias can hide.
    bool isElement = std::exchange(before, last) == "array" && last == "<";
    last = token;
    if (before.starts_with("%") && !countResults(before, token))
      return llvm::formatv(
          "no op in this file can have a result {0}{1}; use a lower number",
          before, token);
    if (isElement && (token == "index" || token.front() == '!'))
      return llvm::formatv("an array cannot hold {0}; write i64 or f64", token);
    bool isAlias = token.front() == '#' || token.front() == '!';
    if (depth == 0 && isAlias && isNext("=")) {
      defined = &*aliases.try_emplace(token).first;
      return std::nullopt;
    }
    if (depth == 0 && startsOp(token))
      defined = nullptr;
    if (StringRef("([{<").contains(token.front()))
      ++depth;
    else if (StringRef(")]}>").contains(token.front()) && depth > 0)
      --depth;
    Extent own{std::ssize(token), 0};
    if (auto alias = isAlias ? aliases.find(token) : aliases.end();
        alias != aliases.end())
      own = alias->second;
    return add(own, own.bytes - std::ssize(token));
  }

  std::optional<std::string> add(Extent token, int64_t growth) {
    if (depth + token.depth > nesting)
      return llvm::formatv("brackets and aliases nest {0} deep here, and the "
                           "limit is {1}; flatten them",
                           depth + token.depth, nesting);
    bytes += growth;
    if (growth > 0 && bytes > fileBytes)
      return llvm::formatv("with its aliases written out, the file passes the "
                           "limit of {0} bytes here; use smaller ones",
                           fileBytes);
    if (!defined)
      return std::nullopt;
    Extent &extent = defined->second;
    extent = {extent.bytes + token.bytes,
              std::max(extent.depth, depth + token.depth)};
    if (extent.bytes > aliasBytes)
      return llvm::formatv("written out, {0} passes the limit of {1} bytes "
                           "for an alias; make it smaller",
                           defined->first(), aliasBytes);
    return std::nullopt;
  }

  StringRef text, rest;
  /// The two tokens before the one that is being measured.
  StringRef before, last;
  int64_t bytes;
  int64_t results = 0;
  int depth = 0;
  llvm::StringMap<uint32_t> highestResults;
  llvm::StringMap<Extent> aliases;
  /// The alias whose definition is being read.
  llvm::StringMapEntry<Extent> *defined = nullptr;
};

} // namespace

std::optional<std::string> findExcess(StringRef text) {
  return Scanner(text).run();
}

} // namespace dsx::limits
