// An allocator for libtorch that maps each large block by itself.

#include "runtime/cpu/MappedTensor.h"

#include "runtime/cpu/Arena.h"
#include "runtime/program/Error.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <memory>

namespace dsx {
namespace {

class Mapping {
public:
  /// The slack for aligning the start is never touched, so it costs no memory.
  explicit Mapping(size_t bytes)
      : length(bytes + kHugePage),
        start(mmap(nullptr, length, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
        data(start) {
    if (start == MAP_FAILED)
      fail("out of memory: cannot get ", bytes,
           " bytes for a tensor; use a smaller batch or more ranks");
    size_t room = length;
    std::align(kHugePage, bytes, data, room);
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
    c10::profiledCPUMemoryReporter().New(data, bytes);
  }
  Mapping(const Mapping &) = delete;
  Mapping &operator=(const Mapping &) = delete;
  ~Mapping() {
    c10::profiledCPUMemoryReporter().Delete(data);
    munmap(start, length);
  }

  void *getData() const { return data; }

private:
  size_t length;
  void *start;
  void *data;
};

struct MappingAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes < kHugePage)
      return c10::GetCPUAllocator()->allocate(bytes);
    auto *mapping = new Mapping(bytes);
    return {mapping->getData(), mapping,
            [](void *owner) { delete static_cast<Mapping *>(owner); },
            at::kCPU};
  }

  void copy_data(void *to, const void *from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

} // namespace

at::Tensor allocateTensor(at::IntArrayRef sizes, at::ScalarType type) {
  // Never destroyed: storages refer to it until the process ends.
  static auto *allocator = new MappingAllocator;
  return at::detail::empty_generic(sizes, allocator,
                                   c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   type, std::nullopt);
}

} // namespace dsx
