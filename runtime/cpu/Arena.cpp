// Keeps the arena in one anonymous mapping.

#include "runtime/cpu/Arena.h"

#include "runtime/program/Error.h"
#include "runtime/program/Sizes.h"

#include <c10/util/ScopeExit.h>
#include <sys/mman.h>

namespace dsx {

Arena::~Arena() {
  if (data)
    munmap(data, capacity);
}

Arena &Arena::getShared() {
  // Never destroyed: a daemon thread may still be in a call at exit.
  static auto *shared = new Arena;
  return *shared;
}

void Arena::grow(int64_t bytes) {
  bytes = addSizes(bytes, kHugePage - 1) / kHugePage * kHugePage;
  // Remapping keeps the pages that are already faulted in.
  void *start = data ? mremap(data, capacity, bytes, MREMAP_MAYMOVE)
                     : mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED)
    fail("out of memory: cannot get ", bytes,
         " bytes for intermediate values; use a smaller batch");
  madvise(start, bytes, MADV_HUGEPAGE);
  // A data loader's forked workers would make every later write copy its page.
  madvise(start, bytes, MADV_WIPEONFORK);
  data = static_cast<std::byte *>(start);
  capacity = bytes;
}

void Arena::release() {
  if (lent.exchange(true))
    return;
  if (data)
    munmap(data, capacity);
  data = nullptr;
  used = capacity = 0;
  lent = false;
}

void Arena::lend(int64_t bytes, const std::function<void(std::byte *)> &body) {
  if (lent.exchange(true))
    return Arena().lend(bytes, body);
  auto giveBack = c10::make_scope_exit([&] { lent = false; });
  if (bytes > capacity)
    grow(bytes);
  used = std::max(used.load(), bytes);
  body(data);
}

} // namespace dsx
