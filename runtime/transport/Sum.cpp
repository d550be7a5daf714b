// Adds arrays of each element type.

#include "runtime/transport/Sum.h"

#include "runtime/program/Error.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <array>

namespace dsx {

template <typename Element, typename Total = Element>
static void addAs(std::span<const std::byte *const> terms, std::byte *sum,
                  int64_t bytes) {
  // Totals build up apart from `sum`, which may be a term not yet read.
  constexpr int64_t kBlock = 1024;
  std::array<Total, kBlock> totals;
  int64_t elements = bytes / static_cast<int64_t>(sizeof(Element));
  for (int64_t start = 0; start < elements; start += kBlock) {
    int64_t count = std::min(kBlock, elements - start);
    auto getTerm = [&](size_t index) {
      return reinterpret_cast<const Element *>(terms[index]) + start;
    };
    const Element *first = getTerm(0);
    const Element *second = getTerm(1);
    for (int64_t i = 0; i < count; ++i)
      totals[i] = static_cast<Total>(first[i]) + static_cast<Total>(second[i]);
    for (size_t index = 2; index < terms.size(); ++index) {
      const Element *term = getTerm(index);
      for (int64_t i = 0; i < count; ++i)
        totals[i] += static_cast<Total>(term[i]);
    }
    std::copy_n(totals.begin(), count,
                reinterpret_cast<Element *>(sum) + start);
  }
}

void addTerms(proto::ElementType type, std::span<const std::byte *const> terms,
              std::byte *sum, int64_t bytes) {
  switch (type) {
  case proto::F32:
  case proto::C64:
    return addAs<float>(terms, sum, bytes);
  case proto::F64:
  case proto::C128:
    return addAs<double>(terms, sum, bytes);
  case proto::F16:
    return addAs<c10::Half, float>(terms, sum, bytes);
  case proto::BF16:
    return addAs<c10::BFloat16, float>(terms, sum, bytes);
  case proto::BOOL:
    return addAs<bool, int>(terms, sum, bytes);
  case proto::U8:
  case proto::I8:
    return addAs<uint8_t>(terms, sum, bytes);
  case proto::I16:
    return addAs<uint16_t>(terms, sum, bytes);
  case proto::I32:
    return addAs<uint32_t>(terms, sum, bytes);
  case proto::I64:
    return addAs<uint64_t>(terms, sum, bytes);
  default:
    fail("cannot add elements of type ", static_cast<int>(type));
  }
}

} // namespace dsx
