// From the vector dialect through LLVM IR to an object file.

#include "codegen/host/HostCompiler.h"

#include "codegen/kernel/Lowering.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/IR/Module.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Support/xxhash.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/TargetParser/Host.h"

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

} // namespace dsx
