// Integer expressions in the size symbols of a model's inputs.

#pragma once

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/Hashing.h"
#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/StringRef.h"

#include <cstdint>
#include <optional>
#include <string>

namespace dsx {

/// An expanded polynomial over atoms: symbols, and operations that polynomials
/// cannot express. Equal polynomials are one object, so a Size is cheap to copy
/// and compare. Sizes that compare unequal may still be equal at run time.
class Size {
public:
  struct Atom;
  struct Term {
    int64_t coefficient;
    llvm::SmallVector<const Atom *, 2> factors;
  };
  enum class Kind : uint8_t {
    Symbol,
    FloorDiv,
    Mod,
    Min,
    Max,
    Measured,
    Place,
    Piece
  };

  Size(int64_t value = 0) : constant(value) {}
  static Size symbol(int64_t index);
  /// A number that only dsx.measure finds, and what it is expected to be.
  static Size measured(int64_t index, Size typical);
  /// The rank's coordinate along a mesh axis.
  static Size place(llvm::StringRef axis);
  /// Of `count` things, each rank in turn takes `count / ranks`, rounded up,
  /// while there are any. These are how many the one at `place` gets, and how
  /// many come before its own.
  static Size piece(Size count, int64_t ranks, Size place);
  static Size pieceStart(Size count, int64_t ranks, Size place);
  /// Applies FloorDiv, Mod, Min or Max. A divisor must not be the constant
  /// zero.
  static Size apply(Kind kind, Size lhs, Size rhs);

  std::optional<int64_t> getConstant() const;
  llvm::SmallVector<Term> getTerms() const;
  /// The index of a measured number that it depends on, if there is one.
  std::optional<int64_t> findMeasured() const;
  /// The most that it can be, if the measured numbers with these indices are at
  /// most their typical values. Nothing if it depends on another.
  std::optional<Size> findMost(llvm::ArrayRef<int64_t> bounded) const;
  /// The value on the first rank, whose pieces are the largest, given each
  /// symbol's.
  int64_t evaluate(llvm::function_ref<int64_t(int64_t)> symbolValue) const;
  std::string str() const;

  friend Size operator+(Size lhs, Size rhs);
  friend Size operator*(Size lhs, Size rhs);
  friend Size operator-(Size lhs, Size rhs) { return lhs + rhs * -1; }
  friend bool operator==(const Size &, const Size &) = default;
  friend std::optional<Size> divideExactly(Size size, Size divisor);
  // NOLINTNEXTLINE(readability-identifier-naming): LLVM looks for this name.
  friend llvm::hash_code hash_value(Size size) {
    return llvm::hash_combine(size.constant, size.polynomial);
  }

private:
  struct Polynomial;
  static Size fromTerms(llvm::SmallVector<Term> terms);
  static Size fromAtom(const Atom &atom);
  std::optional<Size> findBound(llvm::ArrayRef<int64_t> bounded,
                                bool upper) const;

  int64_t constant = 0;
  /// Null for a constant.
  const Polynomial *polynomial = nullptr;
};

struct Size::Atom {
  Kind kind;
  /// For a symbol or a measured number, `lhs` is its index.
  Size lhs, rhs;
  /// For a place, this is its axis.
  std::string text;
  /// For a piece of `lhs` things among `rhs` ranks.
  Size place = 0;
};

using Shape = llvm::SmallVector<Size, 4>;

Size product(llvm::ArrayRef<Size> sizes);

/// The quotient rounded up.
Size ceilDiv(Size size, int64_t divisor);

/// The quotient, if the polynomials divide without a rest.
std::optional<Size> divideExactly(Size size, Size divisor);

/// The shape that both broadcast to, by NumPy's rule, if there is one.
std::optional<Shape> broadcastShapes(llvm::ArrayRef<Size> lhs,
                                     llvm::ArrayRef<Size> rhs);

bool broadcastsTo(llvm::ArrayRef<Size> from, llvm::ArrayRef<Size> to);

/// `shape` with leading dimensions of size 1, up to `rank`.
Shape padShape(llvm::ArrayRef<Size> shape, size_t rank);

} // namespace dsx
