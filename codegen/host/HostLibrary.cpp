// Names kernels by their content, caches their objects, and links with LLD.

#include "codegen/host/HostLibrary.h"

#include "codegen/host/HostCompiler.h"

#include "lld/Common/Driver.h"
#include "mlir/IR/Threading.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/BLAKE3.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"

#include <mutex>

LLD_HAS_DRIVER(elf)

using namespace mlir;

namespace dsx {
namespace {

constexpr size_t digestBytes = 10;

std::string digest(StringRef bytes) {
  return llvm::toHex(
      llvm::BLAKE3::hash<digestBytes>(llvm::arrayRefFromStringRef(bytes)),
      /*LowerCase=*/true);
}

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
    StringRef object = bytes.substr(2 * digestBytes);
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

KernelCall HostLibrary::add(FusionOp fusion, ArrayRef<Strided> inputs,
                            ArrayRef<Strided> outputs) {
  OwningOpRef<ModuleOp> module =
      ModuleOp::create(UnknownLoc::get(fusion.getContext()));
  KernelCall call = buildHostKernel(*module, fusion, inputs, outputs);
  std::string text;
  llvm::raw_string_ostream out(text);
  (*module)->print(out, OpPrintingFlags().assumeVerified().useLocalScope());
  call.symbol = "kernel_" + digest(text);
  SymbolTable::setSymbolName(&module->getBody()->front(), call.symbol);
  kernels.try_emplace(call.symbol, std::move(module));
  return call;
}

llvm::Expected<std::string> HostLibrary::link(StringRef cacheDir) {
  if (kernels.empty())
    return std::string();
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

  auto pathOf = [&](const std::string &name) {
    return (scratch + "/" + name + ".o").str();
  };
  std::mutex mutex;
  std::string failure;
  auto entries = llvm::to_vector(llvm::make_pointer_range(kernels));
  parallelForEach(
      entries.front()->second->getContext(), entries, [&](auto *entry) {
        auto &[symbol, module] = *entry;
        llvm::Expected<std::string> object =
            loadOrCompile(*module, cache.empty() ? cache : cache + symbol);
        if (llvm::Error error = object ? writeFile(pathOf(symbol), *object)
                                       : object.takeError()) {
          std::scoped_lock lock(mutex);
          failure = llvm::toString(std::move(error));
        }
      });
  if (!failure.empty())
    return llvm::createStringError(failure);
  return linkObjects(
      llvm::map_to_vector(llvm::make_first_range(kernels), pathOf),
      (scratch + "/kernels.so").str());
}

} // namespace dsx
