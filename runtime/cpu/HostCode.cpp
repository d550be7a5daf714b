// Opens the kernels from memory, so that no writable folder is needed.

#include "runtime/cpu/HostCode.h"

#include "runtime/libtorch/Parallel.h"
#include "runtime/program/Error.h"

#include <c10/util/SmallVector.h>

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>
#ifdef __aarch64__
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <system_error>

namespace dsx {

/// Fewer elements than this do not repay waking a thread.
constexpr int64_t kGrainElements = 16384;

bool lacksHostFeature(std::string_view feature) {
#if defined(__x86_64__)
#define DSX_FEATURE(name) {name, __builtin_cpu_supports(name) != 0}
  static const std::map<std::string_view, bool> kFeatures{
      DSX_FEATURE("sse3"),
      DSX_FEATURE("ssse3"),
      DSX_FEATURE("sse4.1"),
      DSX_FEATURE("sse4.2"),
      DSX_FEATURE("sse4a"),
      DSX_FEATURE("popcnt"),
      DSX_FEATURE("avx"),
      DSX_FEATURE("avx2"),
      DSX_FEATURE("fma"),
      DSX_FEATURE("fma4"),
      DSX_FEATURE("xop"),
      DSX_FEATURE("f16c"),
      DSX_FEATURE("bmi"),
      DSX_FEATURE("bmi2"),
      DSX_FEATURE("lzcnt"),
      DSX_FEATURE("movbe"),
      DSX_FEATURE("gfni"),
      DSX_FEATURE("avxvnni"),
      DSX_FEATURE("avx512f"),
      DSX_FEATURE("avx512vl"),
      DSX_FEATURE("avx512bw"),
      DSX_FEATURE("avx512dq"),
      DSX_FEATURE("avx512cd"),
      DSX_FEATURE("avx512vbmi"),
      DSX_FEATURE("avx512vbmi2"),
      DSX_FEATURE("avx512ifma"),
      DSX_FEATURE("avx512vnni"),
      DSX_FEATURE("avx512bitalg"),
      DSX_FEATURE("avx512vpopcntdq"),
      DSX_FEATURE("avx512bf16"),
      DSX_FEATURE("avx512fp16")};
#undef DSX_FEATURE
#elif defined(__aarch64__)
  static const std::map<std::string_view, bool> kFeatures{
      {"fullfp16", (getauxval(AT_HWCAP) & HWCAP_ASIMDHP) != 0},
      {"sve", (getauxval(AT_HWCAP) & HWCAP_SVE) != 0},
      {"sve2", (getauxval(AT_HWCAP2) & HWCAP2_SVE2) != 0},
      {"bf16", (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0}};
#else
  static const std::map<std::string_view, bool> kFeatures;
#endif
  // The features not listed are ones that arithmetic does not use.
  auto found = kFeatures.find(feature);
  return found != kFeatures.end() && !found->second;
}

HostCode::HostCode(const proto::Program &program) {
  if (!program.chip().empty())
    fail("the program is for cuda:", program.chip(), ", not for the CPU");
  for (const std::string &feature : program.host_features())
    if (lacksHostFeature(feature))
      fail("the program needs a processor with ", feature,
           ", which this one lacks; compile it again on this machine");
  std::string_view code = program.host_code();
  if (code.empty())
    return;

  descriptor = memfd_create("dsx-kernels", MFD_CLOEXEC);
  while (descriptor >= 0 && !code.empty()) {
    ssize_t written = write(descriptor, code.data(), code.size());
    if (written <= 0)
      break;
    code.remove_prefix(written);
  }
  std::string problem = std::generic_category().message(errno);
  // The loader knows a library by its path, so the descriptor stays open to
  // keep another program from getting the same one.
  if (code.empty()) {
    library = dlopen(concat("/proc/self/fd/", descriptor).c_str(),
                     RTLD_NOW | RTLD_LOCAL);
    if (library)
      return;
    problem = dlerror();
  }
  close(descriptor);
  fail("cannot load the program's kernels: ", problem);
}

HostCode::~HostCode() {
  if (!library)
    return;
  dlclose(library);
  close(descriptor);
}

Backend::Action HostCode::prepare(const proto::Launch &launch) const {
  using Kernel =
      void (*)(void *const *, const int64_t *, uint64_t, int64_t, int64_t);
  auto kernel =
      reinterpret_cast<Kernel>(dlsym(library, launch.symbol().c_str()));
  if (!kernel)
    fail("the program has no kernel named ", launch.symbol());
  return [kernel, &launch](const Task &task) {
    int64_t work = task.sizes[launch.work()];
    if (work <= 0)
      return;
    c10::SmallVector<void *, 32> views;
    for (auto operands : {task.inputs, task.outputs})
      for (const Operand &operand : operands)
        views.push_back(operand.data);
    c10::SmallVector<int64_t, 32> scalars;
    for (int index : launch.scalars())
      scalars.push_back(task.sizes[index]);
    auto body = [&](int64_t begin, int64_t end) {
      kernel(views.data(), scalars.data(), task.seed, begin, end);
    };
    int64_t item =
        std::clamp<int64_t>(task.sizes[launch.item_size()], 1, kGrainElements);
    runInParallel(work, kGrainElements / item, std::ref(body));
  };
}

} // namespace dsx
