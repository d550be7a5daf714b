// From the vector dialect through LLVM IR to an object file.

#include "codegen/host/HostCompiler.h"

#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/LLVMCommon/ConversionTarget.h"
#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Conversion/UBToLLVM/UBToLLVM.h"
#include "mlir/Conversion/VectorToLLVM/ConvertVectorToLLVM.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Passes/PassBuilder.h"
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

LogicalResult lowerToLlvmDialect(ModuleOp module) {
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

  LLVMTypeConverter types(context);
  RewritePatternSet patterns(context);
  populateSCFToControlFlowConversionPatterns(patterns);
  cf::populateControlFlowToLLVMConversionPatterns(types, patterns);
  arith::populateArithToLLVMConversionPatterns(types, patterns);
  populateMathToLLVMConversionPatterns(types, patterns);
  populateVectorToLLVMConversionPatterns(types, patterns);
  ub::populateUBToLLVMConversionPatterns(types, patterns);
  LLVMConversionTarget target(*context);
  target.addLegalOp<ModuleOp>();
  return applyFullConversion(module, target, std::move(patterns));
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

llvm::Error optimize(llvm::Module &module, llvm::TargetMachine &machine) {
  llvm::LoopAnalysisManager loops;
  llvm::FunctionAnalysisManager functions;
  llvm::CGSCCAnalysisManager components;
  llvm::ModuleAnalysisManager modules;
  llvm::PassBuilder builder(&machine);
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(components);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, components, modules);
  llvm::ModulePassManager passes;
  if (llvm::Error error = builder.parsePassPipeline(passes, llvmPasses))
    return error;
  passes.run(module, modules);
  return llvm::Error::success();
}

} // namespace

void registerKernelDialects(DialectRegistry &registry) {
  registry
      .insert<arith::ArithDialect, cf::ControlFlowDialect, LLVM::LLVMDialect,
              math::MathDialect, scf::SCFDialect, vector::VectorDialect>();
  registerBuiltinDialectTranslation(registry);
  registerLLVMDialectTranslation(registry);
}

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
  llvm::LLVMContext context;
  std::unique_ptr<llvm::Module> translated;
  if (succeeded(lowerToLlvmDialect(module)))
    translated = translateModuleToLLVMIR(module, context);
  if (!translated)
    return llvm::createStringError("a kernel could not be lowered to LLVM IR");
  llvm::Expected<std::unique_ptr<llvm::TargetMachine>> machine =
      createMachine();
  if (!machine)
    return machine.takeError();
  translated->setTargetTriple((*machine)->getTargetTriple());
  translated->setDataLayout((*machine)->createDataLayout());
  if (llvm::Error error = optimize(*translated, **machine))
    return error;

  SmallString<0> object;
  llvm::raw_svector_ostream out(object);
  llvm::legacy::PassManager passes;
  if ((*machine)->addPassesToEmitFile(passes, out, nullptr,
                                      llvm::CodeGenFileType::ObjectFile))
    return llvm::createStringError("LLVM cannot write objects for this host");
  passes.run(*translated);
  return std::string(object);
}

} // namespace dsx
