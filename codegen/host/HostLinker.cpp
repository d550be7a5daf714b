// Caches kernels' objects, and links with LLD.

#include "codegen/host/HostLinker.h"

#include "codegen/host/HostCompiler.h"
#include "codegen/kernel/Digest.h"

#include "lld/Common/Driver.h"
#include "mlir/IR/Threading.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"

#include <mutex>

LLD_HAS_DRIVER(elf)

using namespace mlir;

namespace dsx {
namespace {

/// Writes through a temporary file, so that a reader never sees a part.
llvm::Error writeFile(const std::string &path, StringRef bytes) {
  return llvm::writeToOutput(path, [&](llvm::raw_ostream &out) {
    out << bytes;
    return llvm::Error::success();
  });
}

/// A cache entry is the digest of an object and then the object. A damaged one
/// counts as missing, and a cache that cannot be written only costs time.
llvm::Expected<std::string> loadOrCompile(ModuleOp kernel,
                                          const std::string &entry) {
  if (entry.empty())
    return compileForHost(kernel);
  if (auto file = llvm::MemoryBuffer::getFile(entry)) {
    StringRef bytes = (*file)->getBuffer();
    StringRef object = bytes.substr(digestLength);
    if (bytes.starts_with(digest(object)))
      return object.str();
  }
  llvm::Expected<std::string> object = compileForHost(kernel);
  if (object)
    llvm::consumeError(writeFile(entry, digest(*object) + *object));
  return object;
}

llvm::Expected<std::string> linkObjects(ArrayRef<std::string> objects,
                                        const std::string &output) {
  std::vector<const char *> arguments{"ld.lld",      "-shared", "--threads=1",
                                      "--strip-all", "-o",      output.c_str()};
  for (const std::string &object : objects)
    arguments.push_back(object.c_str());
  std::string log;
  llvm::raw_string_ostream out(log);
  if (lld::lldMain(arguments, out, out, {{lld::Gnu, &lld::elf::link}}).retCode)
    return llvm::createStringError("linking the kernels failed: " + log);
  auto file = llvm::MemoryBuffer::getFile(output);
  if (!file)
    return llvm::createFileError(output, file.getError());
  return (*file)->getBuffer().str();
}

} // namespace

llvm::Expected<std::string> linkForHost(ArrayRef<Kernel *> kernels,
                                        StringRef cacheDir) {
  SmallString<128> scratch;
  if (std::error_code error =
          llvm::sys::fs::createUniqueDirectory("dsx-link", scratch))
    return llvm::createStringError("cannot make a temporary folder: " +
                                   error.message());
  llvm::scope_exit cleanUp(
      [&] { std::ignore = llvm::sys::fs::remove_directories(scratch); });
  std::string cache;
  if (!cacheDir.empty()) {
    cache = (cacheDir + "/" + getHostId() + "/").str();
    std::ignore = llvm::sys::fs::create_directories(cache);
  }

  auto pathOf = [&](const Kernel *kernel) {
    return (scratch + "/" + kernel->call.symbol + ".o").str();
  };
  std::mutex mutex;
  std::string failure;
  parallelForEach(
      kernels.front()->module->getContext(), kernels, [&](Kernel *kernel) {
        llvm::Expected<std::string> object =
            loadOrCompile(*kernel->module,
                          cache.empty() ? cache : cache + kernel->call.symbol);
        if (llvm::Error error = object ? writeFile(pathOf(kernel), *object)
                                       : object.takeError()) {
          std::scoped_lock lock(mutex);
          failure = llvm::toString(std::move(error));
        }
      });
  if (!failure.empty())
    return llvm::createStringError(failure);
  return linkObjects(llvm::map_to_vector(kernels, pathOf),
                     (scratch + "/kernels.so").str());
}

} // namespace dsx
