// Opens the libraries. They stay loaded, since both run threads of their own.

#include "runtime/cuda/Libraries.h"

#include "runtime/program/Error.h"

#include <dlfcn.h>

namespace dsx {

static void *openLibrary(const std::string &path, const char *remedy) {
  void *library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library)
    fail("cannot load ", dlerror(), "; ", remedy);
  return library;
}

static void *findFunction(void *library, const char *name) {
  void *function = dlsym(library, name);
  if (!function)
    fail(dlerror(), "; the library is too old for this build of dsx");
  return function;
}

#define DSX_QUOTE(name) #name
#define DSX_LOAD_FUNCTION(name)                                                \
  this->name = reinterpret_cast<decltype(this->name)>(                         \
      findFunction(library, DSX_QUOTE(name)));

Driver::Driver(const std::string &path) {
  void *library = openLibrary(path, "install NVIDIA's driver");
  DSX_DRIVER_FUNCTIONS(DSX_LOAD_FUNCTION)
  check(cuInit(0), "start the CUDA driver");
}

void Driver::check(CUresult result, std::string_view action) const {
  if (result == CUDA_SUCCESS)
    return;
  const char *text = nullptr;
  cuGetErrorString(result, &text);
  fail("cannot ", action, ": ", text ? text : "unknown error", " (CUDA error ",
       result, ")");
}

Nccl::Nccl(const std::string &path) {
  void *library = openLibrary(
      path, "install NCCL, or use transport='gloo', which is much slower");
  DSX_NCCL_FUNCTIONS(DSX_LOAD_FUNCTION)
}

void Nccl::check(ncclResult_t result) const {
  if (result != ncclSuccess && result != ncclInProgress)
    fail("NCCL: ", ncclGetErrorString(result), ". Its last message: \"",
         ncclGetLastError(nullptr), "\". Set NCCL_DEBUG=WARN to see more");
}

} // namespace dsx
