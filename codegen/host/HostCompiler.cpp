// From the vector dialect through LLVM IR to object files, which are cached and
// then linked with LLD.

#include "codegen/host/HostTarget.h"
#include "codegen/kernel/Digest.h"
#include "codegen/kernel/Lowering.h"

#include "lld/Common/Driver.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/Threading.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/IR/Module.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Support/xxhash.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/TargetParser/Host.h"

#include <mutex>

LLD_HAS_DRIVER(elf)

using namespace mlir;

namespace dsx {
namespace {

/// Kernels arrive vectorised, so they need only tidying and hoisting.
constexpr llvm::StringLiteral llvmPasses =
    "function(early-cse,instcombine<no-verify-fixpoint>,simplifycfg,"
    "loop-mssa(loop-rotate,licm),loop(indvars,loop-deletion),"
    "instcombine<no-verify-fixpoint>,simplifycfg)";

/// LLVM has intrinsics for the C library's other functions, but not for this.
void callErf(math::ErfOp op, ModuleOp module) {
  ImplicitLocOpBuilder builder(op.getLoc(), module.getContext());
  auto function = module.lookupSymbol<LLVM::LLVMFuncOp>("erf");
  if (!function) {
    Type f64 = builder.getF64Type();
    builder.setInsertionPointToStart(module.getBody());
    function = LLVM::LLVMFuncOp::create(builder, "erf",
                                        LLVM::LLVMFunctionType::get(f64, f64));
  }
  builder.setInsertionPoint(op);
  Value lanes = op.getOperand();
  for (int64_t lane : llvm::seq(cast<VectorType>(op.getType()).getDimSize(0))) {
    Value input = vector::ExtractOp::create(builder, lanes, lane);
    Value output = LLVM::CallOp::create(builder, function, input).getResult();
    lanes = vector::InsertOp::create(builder, output, lanes, lane);
  }
  op.replaceAllUsesWith(lanes);
  op.erase();
}

LogicalResult expandFunctions(ModuleOp module) {
  MLIRContext *context = module.getContext();
  // In f32 these become polynomials, good to a few units in the last place.
  // Other functions and f64 call the C library, lane by lane.
  RewritePatternSet polynomials(context);
  populateMathPolynomialApproximationPatterns(polynomials, [](StringRef name) {
    return llvm::is_contained({"math.exp", "math.log", "math.tanh", "math.erf"},
                              name);
  });
  if (failed(applyPatternsGreedily(module, std::move(polynomials))))
    return failure();
  module.walk([&](math::ErfOp op) { callErf(op, module); });
  return success();
}

std::string getFeatureString() {
  std::vector<std::string> features;
  for (const auto &[name, enabled] : llvm::sys::getHostCPUFeatures())
    features.push_back((enabled ? "+" : "-") + name.str());
  llvm::sort(features);
  return llvm::join(features, ",");
}

llvm::Expected<std::unique_ptr<llvm::TargetMachine>> createMachine() {
  static const bool missing = llvm::InitializeNativeTarget() ||
                              llvm::InitializeNativeTargetAsmPrinter();
  llvm::Triple triple(llvm::sys::getProcessTriple());
  std::string error = "LLVM has no back end for this processor";
  const llvm::Target *target =
      missing ? nullptr : llvm::TargetRegistry::lookupTarget(triple, error);
  if (!target)
    return llvm::createStringError(error);
  return std::unique_ptr<llvm::TargetMachine>(
      target->createTargetMachine(triple, llvm::sys::getHostCPUName(),
                                  getFeatureString(), {}, llvm::Reloc::PIC_));
}

/// Lowers `module` in place and returns an object file. Several threads may
/// compile at once.
llvm::Expected<std::string> compileForHost(ModuleOp module) {
  llvm::Expected<std::unique_ptr<llvm::TargetMachine>> machine =
      createMachine();
  if (!machine)
    return machine.takeError();
  if (failed(expandFunctions(module)))
    return llvm::createStringError(
        "a kernel's functions could not be expanded");
  llvm::LLVMContext context;
  auto translated = lowerToLlvm(module, context, **machine);
  if (!translated)
    return translated.takeError();
  return optimizeAndEmit(**translated, **machine, llvmPasses,
                         llvm::CodeGenFileType::ObjectFile);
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

std::vector<std::string> getHostFeatures() {
  std::vector<std::string> features;
  for (const auto &[name, enabled] : llvm::sys::getHostCPUFeatures())
    if (enabled)
      features.push_back(name.str());
  llvm::sort(features);
  return features;
}

std::string getHostId() {
  std::string recipe =
      getFeatureString() + LLVM_VERSION_STRING DSX_VERSION + llvmPasses.str();
  return llvm::sys::getHostCPUName().str() + "-" +
         llvm::utohexstr(llvm::xxh3_64bits(recipe), /*LowerCase=*/true);
}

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
