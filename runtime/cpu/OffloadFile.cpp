// Each tensor maps a stretch of the file. Reads and writes of the file meet
// those mappings in the page cache, so the two always agree.

#include "runtime/cpu/OffloadFile.h"

#include "runtime/program/Error.h"
#include "runtime/program/Sizes.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>
#include <system_error>

namespace dsx {

static std::string explain(int code) {
  return std::generic_category().message(code);
}

struct OffloadFile::Extent {
  struct Registry {
    std::mutex mutex;
    /// By the end of the mapping.
    std::map<const std::byte *, const Extent *> extents;
  };

  /// Never destroyed: storages may be freed after static objects are.
  static Registry &getRegistry() {
    static auto *registry = new Registry;
    return *registry;
  }

  static const Extent *find(const std::byte *address) {
    Registry &registry = getRegistry();
    std::scoped_lock lock(registry.mutex);
    auto found = registry.extents.upper_bound(address);
    return found != registry.extents.end() && found->second->data <= address
               ? found->second
               : nullptr;
  }

  Extent(std::shared_ptr<OffloadFile> owner, int64_t length)
      : file(std::move(owner)), offset(file->end.fetch_add(length)),
        length(length) {}
  Extent(const Extent &) = delete;
  Extent &operator=(const Extent &) = delete;

  ~Extent() {
    // A data loader's forked worker shares the file, and must leave it alone.
    if (getpid() != process)
      return;
    if (data) {
      std::scoped_lock lock(getRegistry().mutex);
      getRegistry().extents.erase(data + length);
      munmap(data, length);
    }
    fallocate(file->descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
              offset, length);
  }

  void map() {
    int code = EINTR;
    while (code == EINTR)
      code = posix_fallocate(file->descriptor, offset, length);
    if (code != 0)
      failToUse(code);
    void *start = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED,
                       file->descriptor, offset);
    if (start == MAP_FAILED)
      failToUse(errno);
    data = static_cast<std::byte *>(start);
    std::scoped_lock lock(getRegistry().mutex);
    getRegistry().extents[data + length] = this;
  }

  /// Calls `pread` or `pwrite` until all of the bytes at `address` have moved.
  template <typename Call, typename Pointer>
  void transfer(Call call, const std::byte *address, Pointer memory,
                int64_t bytes) const {
    for (int64_t done = 0; done < bytes;) {
      int64_t moved = call(file->descriptor, memory + done, bytes - done,
                           offset + (address - data) + done);
      if (moved > 0)
        done += moved;
      else if (moved == 0 || errno != EINTR)
        failToUse(moved == 0 ? EIO : errno);
    }
  }

  [[noreturn]] void failToUse(int code) const {
    bool isFull = code == ENOSPC || code == EDQUOT || code == EFBIG;
    fail(
        "cannot offload ", length, " bytes to ", file->folder, ": ",
        explain(code),
        isFull
            ? ". The disk is full; make room on it, or give another offload_dir"
            : "; give another offload_dir");
  }

  std::shared_ptr<OffloadFile> file;
  int64_t offset;
  int64_t length;
  std::byte *data = nullptr;
  pid_t process = getpid();
};

OffloadFile::OffloadFile(std::string folder) : folder(std::move(folder)) {
  std::string path = this->folder + "/dsx-offload-XXXXXX";
  descriptor = mkostemp(path.data(), O_CLOEXEC);
  if (descriptor < 0)
    fail("cannot offload to ", this->folder, ": ", explain(errno),
         "; give an offload_dir that this rank can write to");
  unlink(path.c_str());
}

OffloadFile::~OffloadFile() { close(descriptor); }

at::Tensor OffloadFile::allocate(int64_t bytes) {
  at::TensorOptions options = at::device(at::kCPU).dtype(at::kByte);
  if (bytes <= 0)
    return at::empty({0}, options);
  int64_t page = sysconf(_SC_PAGESIZE);
  auto extent = std::make_shared<Extent>(
      shared_from_this(), addSizes(bytes, page - 1) / page * page);
  extent->map();
  return at::from_blob(extent->data, {bytes}, [extent](void *) {}, options);
}

void OffloadFile::copy(std::byte *to, const std::byte *from, int64_t bytes) {
  if (bytes == 0)
    return;
  if (const Extent *target = Extent::find(to))
    target->transfer(pwrite, to, from, bytes);
  else if (const Extent *source = Extent::find(from))
    source->transfer(pread, from, to, bytes);
  else
    std::memcpy(to, from, bytes);
}

void OffloadFile::releasePages() {
  Extent::Registry &registry = Extent::getRegistry();
  std::scoped_lock lock(registry.mutex);
  for (const auto &[end, extent] : registry.extents)
    madvise(extent->data, extent->length, MADV_DONTNEED);
}

} // namespace dsx
