// Interval arithmetic on sizes that depend on measured numbers. The factors of
// a product are taken not to be negative.

#include "dialect/Size.h"

#include "llvm/ADT/STLExtras.h"

namespace dsx {

std::optional<Size> Size::findMost(llvm::ArrayRef<int64_t> bounded) const {
  return findBound(bounded, /*upper=*/true);
}

std::optional<Size> Size::findBound(llvm::ArrayRef<int64_t> bounded,
                                    bool upper) const {
  if (!findMeasured())
    return *this;
  auto boundAtom = [&](const Atom &atom, bool high) -> std::optional<Size> {
    if (!fromAtom(atom).findMeasured())
      return fromAtom(atom);
    if (atom.kind == Kind::Measured) {
      if (!llvm::is_contained(bounded, atom.lhs.getConstant()))
        return std::nullopt;
      return high ? atom.rhs.findBound(bounded, true) : Size(0);
    }
    std::optional<Size> lhs = atom.lhs.findBound(bounded, high);
    std::optional<Size> rhs = atom.rhs.findBound(bounded, high);
    if (lhs && rhs && (atom.kind == Kind::Min || atom.kind == Kind::Max))
      return apply(atom.kind, *lhs, *rhs);
    int64_t divisor = atom.rhs.getConstant().value_or(0);
    if (!lhs || divisor <= 0)
      return std::nullopt;
    if (atom.kind == Kind::FloorDiv)
      return apply(atom.kind, *lhs, divisor);
    if (!high)
      return Size(0);
    return atom.kind == Kind::Mod ? divisor - 1 : ceilDiv(*lhs, divisor);
  };
  Size sum = 0;
  for (const Term &term : getTerms()) {
    // What is left of x without a part of it grows with x.
    if (term.coefficient == -1 && term.factors.size() == 1 &&
        term.factors[0]->kind == Kind::FloorDiv) {
      const Atom &part = *term.factors[0];
      Size rest = *this - part.lhs + fromAtom(part);
      std::optional<Size> whole = part.lhs.findBound(bounded, upper);
      if (whole && !rest.findMeasured() && part.rhs.getConstant() > 0)
        return rest + *whole - apply(Kind::FloorDiv, *whole, part.rhs);
    }
    Size product = term.coefficient;
    for (const Atom *atom : term.factors) {
      std::optional<Size> factor =
          boundAtom(*atom, upper == (term.coefficient > 0));
      if (!factor)
        return std::nullopt;
      product = product * *factor;
    }
    sum = sum + product;
  }
  return sum;
}

} // namespace dsx
