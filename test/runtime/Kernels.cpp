// Stands in for generated code in the executor's tests.

#include <cstdint>
#include <sys/syscall.h>
#include <unistd.h>

/// Writes each element's index plus the scalar and ten times the seed, and its
/// thread.
extern "C" __attribute__((visibility("default"))) void
count(void *const *views, const int64_t *scalars, uint64_t seed, int64_t begin,
      int64_t end) {
  int64_t thread = syscall(SYS_gettid); // glibc 2.28 has no gettid().
  for (int64_t index = begin; index < end; ++index) {
    static_cast<int64_t *>(views[0])[index] +=
        index + scalars[0] + 10 * static_cast<int64_t>(seed);
    static_cast<int64_t *>(views[1])[index] = thread;
  }
}
