// Evaluates size expressions.

#include "runtime/program/Sizes.h"

#include "runtime/program/Error.h"

#include <algorithm>

namespace dsx {

int64_t addSizes(int64_t lhs, int64_t rhs) {
  int64_t sum = 0;
  if (__builtin_add_overflow(lhs, rhs, &sum))
    fail("a size overflows: ", lhs, " + ", rhs);
  return sum;
}

int64_t multiplySizes(int64_t lhs, int64_t rhs) {
  int64_t product = 0;
  if (__builtin_mul_overflow(lhs, rhs, &product))
    fail("a size overflows: ", lhs, " * ", rhs);
  return product;
}

/// Rounds down. Dividing by zero gives zero: an empty batch makes sizes such as
/// s0*s1 / s0, and there is nothing to compute then.
static int64_t floorDivide(int64_t lhs, int64_t rhs) {
  if (rhs == 0)
    return 0;
  if (rhs == -1)
    return multiplySizes(lhs, -1);
  return lhs / rhs - (lhs % rhs != 0 && (lhs < 0) != (rhs < 0));
}

static int64_t floorModulo(int64_t lhs, int64_t rhs) {
  if (rhs == 0 || rhs == -1)
    return 0;
  int64_t rest = lhs % rhs;
  return rest != 0 && (rest < 0) != (rhs < 0) ? rest + rhs : rest;
}

static int64_t combine(proto::Size::Kind kind, int64_t lhs, int64_t rhs) {
  switch (kind) {
  case proto::Size::ADD:
    return addSizes(lhs, rhs);
  case proto::Size::MUL:
    return multiplySizes(lhs, rhs);
  case proto::Size::FLOOR_DIV:
    return floorDivide(lhs, rhs);
  case proto::Size::MOD:
    return floorModulo(lhs, rhs);
  case proto::Size::MIN:
    return std::min(lhs, rhs);
  default:
    return std::max(lhs, rhs);
  }
}

int64_t getStride(const proto::Interface &interface, int axis) {
  int64_t stride = 1;
  for (int later = axis + 1; later < interface.mesh_size(); ++later)
    if (const proto::MeshAxis &inner = interface.mesh(later);
        inner.among().empty() && inner.parts().empty())
      stride = multiplySizes(stride, inner.ranks());
  return stride;
}

static int64_t findPlace(const proto::Interface &interface, int axis,
                         int rank) {
  return rank / getStride(interface, axis) % interface.mesh(axis).ranks();
}

std::vector<int64_t> evaluateSizes(const proto::Program &program,
                                   std::span<const int64_t> symbols, int rank,
                                   std::span<const int64_t> measured) {
  // A symbol that the compiler found no use for need not be counted.
  if (std::ssize(symbols) < program.symbols())
    fail("the program has ", program.symbols(), " size symbols but got ",
         symbols.size(), " values");
  std::vector<int64_t> values;
  values.reserve(program.sizes_size());
  for (const proto::Size &size : program.sizes()) {
    if (size.kind() == proto::Size::CONSTANT)
      values.push_back(size.lhs());
    else if (size.kind() == proto::Size::SYMBOL)
      values.push_back(symbols[size.lhs()]);
    else if (size.kind() == proto::Size::PLACE)
      values.push_back(
          findPlace(program.interface(), static_cast<int>(size.lhs()), rank));
    else if (size.kind() == proto::Size::MEASURED)
      values.push_back(size.lhs() < std::ssize(measured) ? measured[size.lhs()]
                                                         : 0);
    else
      values.push_back(
          combine(size.kind(), values[size.lhs()], values[size.rhs()]));
  }
  return values;
}

} // namespace dsx
