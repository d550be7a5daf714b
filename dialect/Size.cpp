// Keeps size expressions in a normal form.

#include "dialect/Size.h"

#include "llvm/ADT/STLExtras.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

namespace dsx {

struct Size::Polynomial {
  llvm::SmallVector<Term> terms;
  std::string text;
};

namespace {

// Overflow wraps here. The runtime refuses sizes that overflow.
int64_t wrappingAdd(int64_t lhs, int64_t rhs) {
  return static_cast<int64_t>(static_cast<uint64_t>(lhs) +
                              static_cast<uint64_t>(rhs));
}

int64_t wrappingMul(int64_t lhs, int64_t rhs) {
  return static_cast<int64_t>(static_cast<uint64_t>(lhs) *
                              static_cast<uint64_t>(rhs));
}

int64_t applyToIntegers(Size::Kind kind, int64_t lhs, int64_t rhs) {
  if (kind == Size::Kind::Min)
    return std::min(lhs, rhs);
  if (kind == Size::Kind::Max)
    return std::max(lhs, rhs);
  // A size hint can make a divisor zero where no real input would.
  if (rhs == 0)
    return 0;
  int64_t quotient = rhs == -1 ? wrappingMul(lhs, -1) : lhs / rhs;
  if (rhs != -1 && lhs % rhs != 0 && (lhs < 0) != (rhs < 0))
    --quotient;
  if (kind == Size::Kind::FloorDiv)
    return quotient;
  return wrappingAdd(lhs, wrappingMul(wrappingMul(quotient, rhs), -1));
}

/// The one object with the text of `value`.
template <typename T>
const T *intern(const T &value) {
  static std::mutex mutex;
  static std::map<std::string, T> table;
  std::scoped_lock lock(mutex);
  return &table.try_emplace(value.text, value).first->second;
}

/// Equal layers ask for the same few results over and over. Each call site
/// keeps its recent ones, since each `Compute` is a type of its own.
template <typename Compute>
Size remember(Size lhs, Size rhs, int variant, Compute compute) {
  struct Entry {
    Size lhs, rhs, result;
    int variant = -1;
  };
  constexpr size_t entries = 1 << 12;
  thread_local std::vector<Entry> recent(entries);
  Entry &entry = recent[llvm::hash_combine(lhs, rhs, variant) % entries];
  if (entry.lhs != lhs || entry.rhs != rhs || entry.variant != variant)
    entry = {lhs, rhs, compute(), variant};
  return entry.result;
}

bool atomBefore(const Size::Atom *lhs, const Size::Atom *rhs) {
  return lhs->text < rhs->text;
}

/// Higher degrees come first, so the constant is last.
bool termBefore(const Size::Term &lhs, const Size::Term &rhs) {
  if (lhs.factors.size() != rhs.factors.size())
    return lhs.factors.size() > rhs.factors.size();
  return std::ranges::lexicographical_compare(lhs.factors, rhs.factors,
                                              atomBefore);
}

std::string printTerms(llvm::ArrayRef<Size::Term> terms) {
  std::string text;
  for (const Size::Term &term : terms) {
    std::string digits = std::to_string(term.coefficient);
    bool negative = term.coefficient < 0;
    if (negative)
      digits.erase(0, 1);
    if (!text.empty())
      text += negative ? " - " : " + ";
    else if (negative)
      text += "-";
    const char *separator = "";
    if (digits != "1" || term.factors.empty()) {
      text += digits;
      separator = "*";
    }
    for (const Size::Atom *factor : term.factors) {
      text += separator + factor->text;
      separator = "*";
    }
  }
  return text;
}

/// Divides each term by `divisor`, if all go evenly.
bool divideTerms(llvm::SmallVector<Size::Term> &terms,
                 const Size::Term &divisor) {
  for (Size::Term &term : terms) {
    if (divisor.coefficient <= 0 || term.coefficient % divisor.coefficient != 0)
      return false;
    term.coefficient /= divisor.coefficient;
    for (const Size::Atom *factor : divisor.factors) {
      auto *found = llvm::find(term.factors, factor);
      if (found == term.factors.end())
        return false;
      term.factors.erase(found);
    }
  }
  return true;
}

int64_t evaluateAtom(const Size::Atom &atom,
                     llvm::function_ref<int64_t(int64_t)> symbolValue) {
  int64_t lhs = atom.lhs.evaluate(symbolValue);
  int64_t rhs = atom.rhs.evaluate(symbolValue);
  switch (atom.kind) {
  case Size::Kind::Symbol:
    return symbolValue(lhs);
  case Size::Kind::Measured:
    return rhs;
  case Size::Kind::Place:
    return 0;
  case Size::Kind::Piece:
    return Size::piece(lhs, rhs, atom.place.evaluate(symbolValue))
        .evaluate(symbolValue);
  default:
    return applyToIntegers(atom.kind, lhs, rhs);
  }
}

} // namespace

Size Size::fromTerms(llvm::SmallVector<Term> terms) {
  for (Term &term : terms)
    llvm::sort(term.factors, atomBefore);
  llvm::sort(terms, termBefore);
  llvm::SmallVector<Term> merged;
  for (Term &term : terms) {
    if (!merged.empty() && merged.back().factors == term.factors)
      merged.back().coefficient =
          wrappingAdd(merged.back().coefficient, term.coefficient);
    else
      merged.push_back(std::move(term));
  }
  llvm::erase_if(merged, [](const Term &term) { return !term.coefficient; });
  if (merged.empty())
    return 0;
  if (merged.front().factors.empty())
    return merged.front().coefficient;
  Size size;
  size.polynomial = intern(Polynomial{merged, printTerms(merged)});
  return size;
}

Size Size::fromAtom(const Atom &atom) {
  return fromTerms({Term{1, {intern(atom)}}});
}

Size Size::symbol(int64_t index) {
  return fromAtom({Kind::Symbol, index, 0, "s" + std::to_string(index)});
}

Size Size::measured(int64_t index, Size typical) {
  return fromAtom(
      {Kind::Measured, index, typical,
       "measured(" + std::to_string(index) + ", " + typical.str() + ")"});
}

Size Size::place(llvm::StringRef axis) {
  return fromAtom({Kind::Place, 0, 0, axis.str()});
}

Size Size::pieceStart(Size count, int64_t ranks, Size place) {
  Size start = place * ceilDiv(count, ranks);
  if (place == 0 || place == 1 || divideExactly(count, ranks))
    return start;
  return place == ranks ? count : apply(Kind::Min, start, count);
}

Size Size::piece(Size count, int64_t ranks, Size place) {
  if (place.getConstant() || divideExactly(count, ranks))
    return pieceStart(count, ranks, place + 1) -
           pieceStart(count, ranks, place);
  return fromAtom({Kind::Piece, count, ranks,
                   "piece(" + count.str() + ", " + std::to_string(ranks) +
                       ", " + place.str() + ")",
                   place});
}

Size Size::apply(Kind kind, Size lhs, Size rhs) {
  if (!lhs.polynomial && !rhs.polynomial)
    return applyToIntegers(kind, lhs.constant, rhs.constant);
  return remember(lhs, rhs, static_cast<int>(kind), [=]() mutable -> Size {
    if (kind == Kind::Min || kind == Kind::Max) {
      if (std::optional<int64_t> difference = (lhs - rhs).getConstant())
        return (*difference < 0) == (kind == Kind::Min) ? lhs : rhs;
      if (rhs.str() < lhs.str())
        std::swap(lhs, rhs);
    } else if (llvm::SmallVector<Term> divisor = rhs.getTerms();
               divisor.size() == 1) {
      llvm::SmallVector<Term> terms = lhs.getTerms();
      if (divideTerms(terms, divisor.front()))
        return kind == Kind::Mod ? Size(0) : fromTerms(std::move(terms));
    }
    static constexpr const char *names[] = {"", "floordiv", "mod", "min",
                                            "max"};
    std::string name = names[static_cast<size_t>(kind)];
    return fromAtom(
        {kind, lhs, rhs, name + "(" + lhs.str() + ", " + rhs.str() + ")"});
  });
}

std::optional<int64_t> Size::getConstant() const {
  return polynomial ? std::nullopt : std::optional(constant);
}

llvm::SmallVector<Size::Term> Size::getTerms() const {
  if (polynomial)
    return polynomial->terms;
  return {Term{constant, {}}};
}

int64_t Size::evaluate(llvm::function_ref<int64_t(int64_t)> symbolValue) const {
  if (!polynomial)
    return constant;
  int64_t sum = 0;
  for (const Term &term : polynomial->terms) {
    int64_t value = term.coefficient;
    for (const Atom *atom : term.factors)
      value = wrappingMul(value, evaluateAtom(*atom, symbolValue));
    sum = wrappingAdd(sum, value);
  }
  return sum;
}

std::string Size::str() const {
  return polynomial ? polynomial->text : std::to_string(constant);
}

std::optional<int64_t> Size::findMeasured() const {
  for (const Term &term : getTerms()) {
    for (const Atom *atom : term.factors) {
      if (atom->kind == Kind::Measured)
        return atom->lhs.getConstant();
      for (Size part : {atom->lhs, atom->rhs})
        if (std::optional<int64_t> found = part.findMeasured())
          return found;
    }
  }
  return std::nullopt;
}

std::optional<Size> divideExactly(Size size, Size divisor) {
  Size::Term leading = divisor.getTerms().front();
  if (leading.coefficient == INT64_MIN)
    return std::nullopt;
  if (leading.coefficient < 0)
    return divideExactly(size * -1, divisor * -1);
  Size quotient = 0;
  while (size != 0) {
    llvm::SmallVector<Size::Term> next{size.getTerms().front()};
    if (!divideTerms(next, leading))
      return std::nullopt;
    Size term = Size::fromTerms(std::move(next));
    quotient = quotient + term;
    size = size - term * divisor;
  }
  return quotient;
}

Size operator+(Size lhs, Size rhs) {
  if (!lhs.polynomial && !rhs.polynomial)
    return wrappingAdd(lhs.constant, rhs.constant);
  return remember(lhs, rhs, 0, [&]() -> Size {
    llvm::SmallVector<Size::Term> terms = lhs.getTerms();
    terms.append(rhs.getTerms());
    return Size::fromTerms(std::move(terms));
  });
}

Size operator*(Size lhs, Size rhs) {
  if (!lhs.polynomial && !rhs.polynomial)
    return wrappingMul(lhs.constant, rhs.constant);
  return remember(lhs, rhs, 0, [&]() -> Size {
    llvm::SmallVector<Size::Term> terms;
    for (const Size::Term &left : lhs.getTerms()) {
      for (Size::Term term : rhs.getTerms()) {
        term.coefficient = wrappingMul(term.coefficient, left.coefficient);
        term.factors.append(left.factors);
        terms.push_back(std::move(term));
      }
    }
    return Size::fromTerms(std::move(terms));
  });
}

Size product(llvm::ArrayRef<Size> sizes) {
  Size result = 1;
  for (Size size : sizes)
    result = result * size;
  return result;
}

Size ceilDiv(Size size, int64_t divisor) {
  Size quotient = Size::apply(Size::Kind::FloorDiv, size, divisor);
  if (Size::apply(Size::Kind::Mod, size, divisor) == 0)
    return quotient;
  return Size::apply(Size::Kind::FloorDiv, size + (divisor - 1), divisor);
}

Shape padShape(llvm::ArrayRef<Size> shape, size_t rank) {
  Shape padded(rank - shape.size(), 1);
  padded.append(shape.begin(), shape.end());
  return padded;
}

std::optional<Shape> broadcastShapes(llvm::ArrayRef<Size> lhs,
                                     llvm::ArrayRef<Size> rhs) {
  size_t rank = std::max(lhs.size(), rhs.size());
  Shape result = padShape(lhs, rank);
  for (auto [size, other] : llvm::zip(result, padShape(rhs, rank))) {
    if (size == 1)
      size = other;
    else if (other != 1 && other != size)
      return std::nullopt;
  }
  return result;
}

bool broadcastsTo(llvm::ArrayRef<Size> from, llvm::ArrayRef<Size> to) {
  std::optional<Shape> joined = broadcastShapes(from, to);
  return joined && llvm::ArrayRef(*joined) == to;
}

} // namespace dsx
