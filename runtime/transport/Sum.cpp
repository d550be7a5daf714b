// Adds arrays of each element type.

#include "runtime/transport/Sum.h"

#include "runtime/program/Error.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <array>

namespace dsx {

template <typename Element, typename Total = Element>
static void addAs(const Summation &how, std::span<const std::byte *const> terms,
                  std::byte *sum, int64_t bytes) {
  if (!std::is_floating_point_v<Total> && how.scale != 1)
    fail("cannot scale a sum of integers");
  // Totals build up apart from `sum`, which may be a term not yet read.
  constexpr int64_t kBlock = 256;
  std::array<Total, kBlock> totals;
  int64_t elements = bytes / static_cast<int64_t>(sizeof(Element));
  for (int64_t start = 0; start < elements; start += kBlock) {
    int64_t count = std::min(kBlock, elements - start);
    auto getTerm = [&](size_t index) {
      return reinterpret_cast<const Element *>(terms[index]) + start;
    };
    // The processor's own prefetching stops at each page.
    constexpr int64_t kAhead = 4096, kCacheLine = 64;
    int64_t ahead = start * int64_t{sizeof(Element)} + kAhead;
    for (int64_t at = ahead;
         at < std::min(ahead + kBlock * int64_t{sizeof(Element)}, bytes);
         at += kCacheLine) {
      for (const std::byte *term : terms)
        __builtin_prefetch(term + at, /*write=*/0, /*locality=*/2);
      __builtin_prefetch(sum + at, /*write=*/1, /*locality=*/2);
    }
    const Element *first = getTerm(0);
    for (int64_t i = 0; i < count; ++i)
      totals[i] = static_cast<Total>(first[i]);
    for (size_t index = 1; index < terms.size(); ++index) {
      const Element *term = getTerm(index);
      for (int64_t i = 0; i < count; ++i)
        totals[i] += static_cast<Total>(term[i]);
    }
    Element *output = reinterpret_cast<Element *>(sum) + start;
    auto scale = static_cast<Total>(how.scale);
    if (how.adds)
      for (int64_t i = 0; i < count; ++i)
        output[i] = static_cast<Element>(static_cast<Total>(output[i]) +
                                         scale * totals[i]);
    else
      for (int64_t i = 0; i < count; ++i)
        output[i] = static_cast<Element>(scale * totals[i]);
  }
}

void addTerms(const Summation &how, std::span<const std::byte *const> terms,
              std::byte *sum, int64_t bytes) {
  switch (how.type) {
  case proto::F32:
  case proto::C64:
    return addAs<float>(how, terms, sum, bytes);
  case proto::F64:
  case proto::C128:
    return addAs<double>(how, terms, sum, bytes);
  case proto::F16:
    return addAs<c10::Half, float>(how, terms, sum, bytes);
  case proto::BF16:
    return addAs<c10::BFloat16, float>(how, terms, sum, bytes);
  case proto::BOOL:
    return addAs<bool, int>(how, terms, sum, bytes);
  case proto::U8:
  case proto::I8:
    return addAs<uint8_t>(how, terms, sum, bytes);
  case proto::I16:
    return addAs<uint16_t>(how, terms, sum, bytes);
  case proto::I32:
    return addAs<uint32_t>(how, terms, sum, bytes);
  case proto::I64:
    return addAs<uint64_t>(how, terms, sum, bytes);
  default:
    fail("cannot add elements of type ", static_cast<int>(how.type));
  }
}

} // namespace dsx
