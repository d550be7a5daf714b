// dsx-opt: mlir-opt with the dsx dialect, whose default is the whole pipeline.

#include "codegen/Listing.h"
#include "codegen/ProgramWriter.h"
#include "codegen/gpu/GpuTarget.h"
#include "codegen/host/HostTarget.h"
#include "codegen/kernel/Lowering.h"
#include "dialect/Limits.h"
#include "dialect/Types.h"
#include "planner/Outline.h"
#include "runtime/program/Error.h"
#include "runtime/program/InputFile.h"
#include "runtime/program/ProgramFile.h"
#include "tools/dsx-opt/Flags.h"

#include "mlir/Bytecode/BytecodeReader.h"
#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/MemoryBuffer.h"

using namespace dsx;
using namespace mlir;

namespace {

namespace cl = llvm::cl;

/// The first two are IR, the last is the planner's, and the others need
/// codegen.
enum class Output : uint8_t { Ir, Fused, Listing, Report, Ptx, Program, Plan };

cl::OptionCategory category("dsx output");
cl::opt<Output> emit(
    "emit", cl::desc("What to write"), cl::cat(category),
    cl::values(clEnumValN(Output::Ir, "ir", "Partitioned IR (the default)"),
               clEnumValN(Output::Fused, "fused", "The IR after fusion"),
               clEnumValN(Output::Listing, "listing", "The program, as text"),
               clEnumValN(Output::Report, "report",
                          "Modules, kernels and collectives"),
               clEnumValN(Output::Ptx, "ptx", "The kernels of a CUDA target"),
               clEnumValN(Output::Program, "program", "A program.dsx file"),
               clEnumValN(Output::Plan, "plan",
                          "Predictions for a cluster, as JSON")));
cl::opt<bool> verifyOnly("verify-only", cl::cat(category),
                         cl::desc("Check the input and print it unchanged"));
cl::opt<std::string> kernelCache("kernel-cache", cl::cat(category),
                                 cl::desc("A folder for compiled kernels"));
cl::opt<std::string> libdevice(
    "libdevice", cl::cat(category),
    cl::desc("NVIDIA's libdevice.10.bc (default: the CUDA toolkit's)"));
cl::opt<bool> hostId("host-id", cl::cat(category),
                     cl::desc("Print the host that kernels are compiled for"));

/// Writes the module's program to `out`, whole or as the text that `output`
/// names, and leaves the module empty. A report is for the sizes `hints`. As a
/// pass, codegen shares mlir-opt's diagnostics and timing.
class EmitPass : public PassWrapper<EmitPass, OperationPass<ModuleOp>> {
public:
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(EmitPass)

  EmitPass(llvm::raw_ostream &out, Output output, CodegenOptions options,
           ArrayRef<int64_t> hints)
      : out(out), output(output), options(std::move(options)), hints(hints) {}

  StringRef getName() const override { return "Emit"; }

  void getDependentDialects(DialectRegistry &registry) const override {
    registerKernelDialects(registry);
    if (options.target.kind != Target::Kind::Cpu)
      registerGpuDialects(registry);
  }

  void runOnOperation() override {
    std::optional<proto::Program> program =
        writeProgram(getOperation(), options);
    if (!program)
      return signalPassFailure();
    if (output == Output::Listing)
      printListing(*program, out);
    else if (output == Output::Report)
      report(*program);
    else if (output == Output::Ptx)
      out << program->ptx();
    else
      out << encodeProgram(*program);
    // mlir-opt goes on to verify and print the module, which nobody reads.
    getOperation().getBody()->clear();
  }

private:
  void report(const proto::Program &program) {
    try {
      printReport(program, completeSymbols(program, hints), out);
    } catch (const dsx::Error &error) {
      emitError(getOperation().getLoc(), error.what());
      signalPassFailure();
    }
  }

  llvm::raw_ostream &out;
  Output output;
  CodegenOptions options;
  std::vector<int64_t> hints;
};

/// Null after an error that it has printed.
std::unique_ptr<llvm::MemoryBuffer> readModel(const std::string &path) {
  auto input = llvm::MemoryBuffer::getMemBufferCopy(
      readInputFile(path, {limits::fileBytes,
                           "a model's file holds no weights, so write it "
                           "with dsx.export, or compile it in parts"}),
      path == "-" ? "<stdin>" : path);
  // MLIR's reader of bytecode trusts its input, and no limit can be checked.
  if (isBytecode(*input))
    fail(input->getBufferIdentifier().str(),
         " is MLIR bytecode, which dsx does not read; pass the text that "
         "dsx.export writes");
  if (auto excess = limits::findExcess(input->getBuffer())) {
    llvm::errs() << input->getBufferIdentifier() << ":" << *excess << "\n";
    return nullptr;
  }
  return input;
}

/// Nothing after an error that MLIR has printed.
std::optional<std::string> compile(std::unique_ptr<llvm::MemoryBuffer> input,
                                   DialectRegistry &registry,
                                   const proto::Options &options,
                                   bool wantsPipeline) {
  Target target = parseTarget(options).value_or(Target());
  if (emit == Output::Ptx && target.kind != Target::Kind::Cuda)
    fail("--emit=ptx needs a GPU to compile for, as in --target cuda:sm_90");
  PipelineOptions pipeline{options, makeMeasure(target),
                           emit == Output::Ir ? "overlap" : "fuse",
                           getDumpDir()};
  std::string result;
  llvm::raw_string_ostream out(result);

  bool generates = emit != Output::Ir && emit != Output::Fused;
  const MlirOptMainConfig given = MlirOptMainConfig::createFromCLOptions();
  if (given.shouldEmitBytecode())
    fail("dsx does not read MLIR bytecode, and so writes none; leave "
         "--emit-bytecode out");
  MlirOptMainConfig config = given;
  config.setPassPipelineSetupFn([&](PassManager &manager) {
    if (failed(given.setupPassPipeline(manager)))
      return failure();
    // Passes named by their flags run alone, unless a dsx flag asks for more.
    if (wantsPipeline || (manager.empty() && !verifyOnly))
      buildPipeline(manager, pipeline);
    if (generates)
      manager.addPass(std::make_unique<EmitPass>(
          out, emit, CodegenOptions{target, kernelCache, libdevice},
          getBatchSizes(options)));
    return success();
  });
  if (failed(MlirOptMain(generates ? llvm::nulls() : out, std::move(input),
                         registry, config)))
    return std::nullopt;
  return result;
}

std::optional<std::string> produce(const std::string &inputPath,
                                   DialectRegistry &registry) {
  if (hostId)
    return getHostId() + "\n";
  if (std::optional<std::string> cluster = showCluster())
    return cluster;
  proto::Options options = readOptionFlags();
  bool plans = wantsPlanner(emit == Output::Plan);
  if (!plans) {
    completeOptions(options);
    completeRates(options);
  }
  bool wantsPipeline = plans || hasOptionFlags() || emit.getNumOccurrences();
  if (verifyOnly && wantsPipeline)
    fail("--verify-only compiles nothing, so it takes no other dsx flag");
  std::unique_ptr<llvm::MemoryBuffer> input = readModel(inputPath);
  if (!input)
    return std::nullopt;
  if (emit == Output::Plan)
    return writePlans(*input, registry, options, getDumpDir());
  if (plans)
    options = chooseOptions(*input, registry, options);
  return compile(std::move(input), registry, options, wantsPipeline);
}

/// The file is replaced only by a whole result, even if it is the input.
void write(const std::string &result, const std::string &path) {
  if (emit == Output::Program && path == "-" && llvm::outs().is_displayed())
    fail("a program is binary; name a file with -o");
  if (llvm::Error failure =
          llvm::writeToOutput(path, [&](llvm::raw_ostream &file) {
            file << result;
            return llvm::Error::success();
          }))
    fail("cannot write ", llvm::toString(std::move(failure)));
}

} // namespace

int main(int argc, char **argv) {
  llvm::InitLLVM init(argc, argv);
  llvm::setBugReportMsg("dsx-opt crashed. That is a bug in dsx; please report "
                        "it with the input file.\n");
  cl::SetVersionPrinter(
      [](llvm::raw_ostream &out) { out << "dsx-opt " DSX_VERSION "\n"; });
  registerPasses();
  registerOptionFlags();
  DialectRegistry registry;
  registry.insert<DsxDialect>();
  // Messages name the source line and the types; a dump of the op adds noise.
  registry.addExtension(+[](MLIRContext *context, DsxDialect *) {
    context->printOpOnDiagnostic(false);
  });

  // LLVM's back ends register hundreds of flags that mean nothing here.
  for (auto &entry : cl::getRegisteredOptions())
    if (llvm::is_contained(entry.second->Categories, &cl::getGeneralCategory()))
      entry.second->setHiddenFlag(cl::Hidden);
  auto [input, output] = registerAndParseCLIOptions(
      argc, argv, "dsx-opt: the dsx compiler\n", registry);
  try {
    std::optional<std::string> result = produce(input, registry);
    if (result)
      write(*result, output);
    return result ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception &error) {
    llvm::errs() << "dsx-opt: error: " << error.what() << "\n";
    return EXIT_FAILURE;
  }
}
