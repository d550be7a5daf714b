// Shares a memfd through /proc. An address is the descriptor's path there, a
// space, and the memfd's random name.

#include "runtime/transport/SharedSegment.h"

#include "runtime/program/Error.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <random>
#include <system_error>

namespace dsx {

[[noreturn]] static void failWithErrno(const char *action) {
  fail("cannot ", action,
       " shared memory: ", std::generic_category().message(errno));
}

Descriptor::~Descriptor() {
  if (number >= 0)
    ::close(number);
}

std::unique_ptr<SharedSegment> SharedSegment::create(size_t bytes) {
  std::random_device random;
  std::string name = concat("dsx-", std::hex, random(), random(), random());
  int descriptor = memfd_create(name.c_str(), MFD_CLOEXEC);
  if (descriptor < 0)
    failWithErrno("create");
  std::unique_ptr<SharedSegment> segment(new SharedSegment(
      descriptor, concat("/proc/", getpid(), "/fd/", descriptor, " ", name)));
  // Reserving the pages now turns a shortage into an error instead of SIGBUS.
  if (fallocate(descriptor, 0, 0, static_cast<off_t>(bytes)) != 0)
    failWithErrno("reserve");
  segment->map(bytes);
  return segment;
}

std::unique_ptr<SharedSegment> SharedSegment::open(const std::string &address,
                                                   size_t bytes) {
  size_t space = address.find(' ');
  std::string path = address.substr(0, space);
  std::string name = address.substr(space + 1);
  // On another host, or in another container, the path is somebody else's file.
  std::error_code error;
  std::string target = std::filesystem::read_symlink(path, error);
  if (error || !target.starts_with("/memfd:" + name) ||
      std::filesystem::file_size(path, error) != bytes)
    fail("the ranks are on different hosts or cannot see each other's memory");
  int descriptor = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0)
    failWithErrno("open");
  std::unique_ptr<SharedSegment> segment(
      new SharedSegment(descriptor, address));
  segment->map(bytes);
  return segment;
}

void SharedSegment::map(size_t size) {
  void *start = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                     MAP_SHARED | MAP_POPULATE, file.get(), 0);
  if (start == MAP_FAILED)
    failWithErrno("map");
  data = static_cast<std::byte *>(start);
  bytes = size;
}

SharedSegment::~SharedSegment() {
  if (data)
    munmap(data, bytes);
}

} // namespace dsx
