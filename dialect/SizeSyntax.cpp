// The grammar of sizes, and their attribute.

#include "dialect/Limits.h"
#include "dialect/Ops.h"

#include "llvm/ADT/StringSwitch.h"

using namespace mlir;

namespace dsx {
namespace {

/// Parses a size by recursive descent. The limits keep a hostile file from
/// exhausting the stack, or memory by expanding a product of sums.
class SizeParser {
public:
  explicit SizeParser(AsmParser &parser) : parser(parser) {}

  ParseResult parseSum(Size &size) {
    if (parseProduct(size))
      return failure();
    while (true) {
      bool plus = succeeded(parser.parseOptionalPlus());
      if (!plus && failed(parser.parseOptionalMinus()))
        return success();
      Size next;
      if (parseProduct(next))
        return failure();
      size = plus ? size + next : size - next;
      if (checkBounds(size))
        return failure();
    }
  }

private:
  ParseResult fail(const Twine &message) {
    return parser.emitError(parser.getCurrentLocation(), message);
  }

  ParseResult failOnLength(int64_t limit, StringRef what) {
    return fail("this size expression is too long: it passes the limit of " +
                Twine(limit) + " " + what + "; simplify it");
  }

  ParseResult checkBounds(Size size) {
    SmallVector<Size::Term> terms = size.getTerms();
    // It would print as a minus and a number that does not fit.
    if (llvm::is_contained(
            llvm::map_range(
                terms, [](const Size::Term &term) { return term.coefficient; }),
            INT64_MIN))
      return fail("this size overflows 64 bits");
    if (std::ssize(terms) > limits::sizeTerms)
      return failOnLength(limits::sizeTerms, "terms when multiplied out");
    if (std::ssize(size.str()) > limits::sizeCharacters)
      return failOnLength(limits::sizeCharacters,
                          "characters when multiplied out");
    return success();
  }

  ParseResult parseProduct(Size &size) {
    size = 1;
    do {
      Size factor;
      if (parseFactor(factor))
        return failure();
      size = size * factor;
      if (checkBounds(size))
        return failure();
    } while (succeeded(parser.parseOptionalStar()));
    return success();
  }

  ParseResult parseFactor(Size &size) {
    if (++factors > limits::sizeFactors)
      return failOnLength(limits::sizeFactors, "factors");
    if (succeeded(parser.parseOptionalMinus())) {
      if (parseFactor(size))
        return failure();
      size = size * -1;
      return success();
    }
    if (succeeded(parser.parseOptionalLParen()))
      return failure(parseSum(size) || parser.parseRParen());
    int64_t number = 0;
    if (OptionalParseResult parsed = parser.parseOptionalInteger(number);
        parsed.has_value()) {
      size = number;
      return *parsed;
    }
    StringRef name;
    if (failed(parser.parseOptionalKeyword(&name)))
      return fail("expected a size, such as 64 or s0");
    if (name.starts_with("s") && !name.drop_front().getAsInteger(10, number) &&
        number < limits::symbols) {
      size = Size::symbol(number);
      return success();
    }
    if (sharesBatch(name) || name == expertAxis) {
      size = Size::place(name);
      return success();
    }
    if (name == "piece")
      return parsePiece(size);
    return name == "measured" ? parseMeasured(size) : parseCall(name, size);
  }

  ParseResult parsePiece(Size &size) {
    Size count, place;
    int64_t ranks = 0;
    if (parser.parseLParen() || parseSum(count) || parser.parseComma() ||
        parser.parseInteger(ranks) || parser.parseComma() || parseSum(place) ||
        parser.parseRParen())
      return failure();
    if (ranks < 1)
      return fail("a piece needs at least one rank");
    size = Size::piece(count, ranks, place);
    return success();
  }

  ParseResult parseMeasured(Size &size) {
    int64_t index = 0;
    if (parser.parseLParen() || parser.parseInteger(index) ||
        parser.parseComma() || parseSum(size) || parser.parseRParen())
      return failure();
    if (index < 0 || index >= limits::symbols)
      return fail("this index is out of range");
    size = Size::measured(index, size);
    return success();
  }

  ParseResult parseCall(StringRef name, Size &size) {
    Size::Kind kind = llvm::StringSwitch<Size::Kind>(name)
                          .Case("floordiv", Size::Kind::FloorDiv)
                          .Case("mod", Size::Kind::Mod)
                          .Case("min", Size::Kind::Min)
                          .Case("max", Size::Kind::Max)
                          .Default(Size::Kind::Symbol);
    if (kind == Size::Kind::Symbol)
      return fail("unknown size '" + name + "'; symbols are s0, s1, ...");
    Size lhs, rhs;
    if (parser.parseLParen() || parseSum(lhs) || parser.parseComma() ||
        parseSum(rhs) || parser.parseRParen())
      return failure();
    if (rhs == 0 && (kind == Size::Kind::FloorDiv || kind == Size::Kind::Mod))
      return fail("this size divides by zero");
    size = Size::apply(kind, lhs, rhs);
    return success();
  }

  AsmParser &parser;
  int factors = 0;
};

} // namespace

ParseResult parseSize(AsmParser &parser, Size &size) {
  return SizeParser(parser).parseSum(size);
}

Attribute SizeAttr::parse(AsmParser &parser, Type) {
  Size size;
  if (parser.parseLess() || parseSize(parser, size) || parser.parseGreater())
    return {};
  return get(parser.getContext(), size);
}

void SizeAttr::print(AsmPrinter &printer) const {
  printer << "<" << getValue().str() << ">";
}

} // namespace dsx
