// dsx-opt: mlir-opt with the dsx dialect, whose default is the whole pipeline.

#include "codegen/host/HostCompiler.h"
#include "dialect/Types.h"
#include "tools/dsx-opt/Emit.h"
#include "tools/dsx-opt/Flags.h"

#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Support/FileUtilities.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/MemoryBuffer.h"

using namespace mlir;

namespace {

namespace cl = llvm::cl;

using dsx::Output;

cl::OptionCategory category("dsx output");
cl::opt<Output> emit(
    "emit", cl::desc("What to write"), cl::cat(category),
    cl::values(clEnumValN(Output::Ir, "ir", "Partitioned IR (the default)"),
               clEnumValN(Output::Fused, "fused", "The IR after fusion"),
               clEnumValN(Output::Listing, "listing", "The program, as text"),
               clEnumValN(Output::Report, "report",
                          "Kernels and collectives by stream"),
               clEnumValN(Output::Ptx, "ptx", "The kernels of a CUDA target"),
               clEnumValN(Output::Program, "program", "A program.dsx file")));
cl::opt<bool> verifyOnly("verify-only", cl::cat(category),
                         cl::desc("Check the input and print it unchanged"));
cl::opt<std::string> kernelCache("kernel-cache", cl::cat(category),
                                 cl::desc("A folder for compiled kernels"));
cl::opt<std::string> libdevice(
    "libdevice", cl::cat(category),
    cl::desc("NVIDIA's libdevice.10.bc (default: the CUDA toolkit's)"));
cl::opt<bool> hostId("host-id", cl::cat(category),
                     cl::desc("Print the host that kernels are compiled for"));

int fail(const llvm::Twine &message) {
  llvm::errs() << "dsx-opt: error: " << message << "\n";
  return EXIT_FAILURE;
}

int compile(const std::string &inputPath, const std::string &outputPath,
            DialectRegistry &registry) {
  llvm::Expected<dsx::FlagOptions> options = dsx::readOptionFlags();
  if (!options)
    return fail(llvm::toString(options.takeError()));
  options->pipeline.lower = emit != Output::Ir;
  options->pipeline.measure = dsx::makeMeasure(options->target);
  if (emit == Output::Ptx && options->target.kind != dsx::Target::Kind::Cuda)
    return fail(
        "--emit=ptx needs a GPU to compile for, as in --target cuda:sm_90");
  bool wantsPipeline = dsx::hasOptionFlags() || emit.getNumOccurrences();
  if (verifyOnly && wantsPipeline)
    return fail(
        "--verify-only compiles nothing, so it takes no other dsx flag");

  std::string error;
  std::unique_ptr<llvm::MemoryBuffer> input = openInputFile(inputPath, &error);
  if (!input)
    return fail(error);
  // The file is replaced only by a whole result, even if it is the input.
  std::string result;
  llvm::raw_string_ostream out(result);

  bool generates = emit != Output::Ir && emit != Output::Fused;
  const MlirOptMainConfig given = MlirOptMainConfig::createFromCLOptions();
  MlirOptMainConfig config = given;
  config.setPassPipelineSetupFn([&](PassManager &manager) {
    if (failed(given.setupPassPipeline(manager)))
      return failure();
    // Passes named by their flags run alone, unless a dsx flag asks for more.
    if (wantsPipeline || (manager.empty() && !verifyOnly))
      dsx::buildPipeline(manager, options->pipeline);
    if (generates)
      manager.addPass(dsx::createEmitPass(
          out, emit, {options->target, kernelCache, libdevice}));
    return success();
  });
  if (failed(MlirOptMain(generates ? llvm::nulls() : out, std::move(input),
                         registry, config)))
    return EXIT_FAILURE;

  if (emit == Output::Program && outputPath == "-" &&
      llvm::outs().is_displayed())
    return fail("a program is binary; name a file with -o");
  if (llvm::Error failure =
          llvm::writeToOutput(outputPath, [&](llvm::raw_ostream &file) {
            file << result;
            return llvm::Error::success();
          }))
    return fail("cannot write " + llvm::toString(std::move(failure)));
  return EXIT_SUCCESS;
}

} // namespace

int main(int argc, char **argv) {
  llvm::InitLLVM init(argc, argv);
  llvm::setBugReportMsg("dsx-opt crashed. That is a bug in dsx; please report "
                        "it with the input file.\n");
  cl::SetVersionPrinter(
      [](llvm::raw_ostream &out) { out << "dsx-opt " DSX_VERSION "\n"; });
  dsx::registerPasses();
  DialectRegistry registry;
  registry.insert<dsx::DsxDialect>();
  // Messages name the source line and the types; a dump of the op adds noise.
  registry.addExtension(+[](MLIRContext *context, dsx::DsxDialect *) {
    context->printOpOnDiagnostic(false);
  });

  // LLVM's back ends register hundreds of flags that mean nothing here.
  for (auto &entry : cl::getRegisteredOptions())
    if (llvm::is_contained(entry.second->Categories, &cl::getGeneralCategory()))
      entry.second->setHiddenFlag(cl::Hidden);
  auto [input, output] = registerAndParseCLIOptions(
      argc, argv, "dsx-opt: the dsx compiler\n", registry);
  if (!hostId)
    return compile(input, output, registry);
  llvm::outs() << dsx::getHostId() << "\n";
  return EXIT_SUCCESS;
}
