// dsx-opt: mlir-opt with the dsx dialect, whose default is the whole pipeline.

#include "codegen/host/HostCompiler.h"
#include "dialect/Limits.h"
#include "dialect/Types.h"
#include "planner/Outline.h"
#include "runtime/program/Error.h"
#include "runtime/program/InputFile.h"
#include "tools/dsx-opt/Emit.h"
#include "tools/dsx-opt/Flags.h"
#include "tools/dsx-opt/Planning.h"

#include "mlir/Bytecode/BytecodeReader.h"
#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/MemoryBuffer.h"

using namespace mlir;

namespace {

namespace cl = llvm::cl;

using dsx::fail;
using dsx::Output;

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

/// Null after an error that it has printed.
std::unique_ptr<llvm::MemoryBuffer> readModel(const std::string &path) {
  auto input = llvm::MemoryBuffer::getMemBufferCopy(
      dsx::readInputFile(path, {dsx::limits::fileBytes,
                                "a model's file holds no weights, so write it "
                                "with dsx.export, or compile it in parts"}),
      path == "-" ? "<stdin>" : path);
  // MLIR's reader of bytecode trusts its input, and no limit can be checked.
  if (isBytecode(*input))
    fail(input->getBufferIdentifier().str(),
         " is MLIR bytecode, which dsx does not read; pass the text that "
         "dsx.export writes");
  if (auto excess = dsx::limits::findExcess(input->getBuffer())) {
    llvm::errs() << input->getBufferIdentifier() << ":" << *excess << "\n";
    return nullptr;
  }
  return input;
}

/// Nothing after an error that MLIR has printed.
std::optional<std::string> compile(std::unique_ptr<llvm::MemoryBuffer> input,
                                   DialectRegistry &registry,
                                   const dsx::proto::Options &options,
                                   bool wantsPipeline) {
  dsx::Target target = dsx::parseTarget(options).value_or(dsx::Target());
  if (emit == Output::Ptx && target.kind != dsx::Target::Kind::Cuda)
    fail("--emit=ptx needs a GPU to compile for, as in --target cuda:sm_90");
  dsx::PipelineOptions pipeline{options, dsx::makeMeasure(target),
                                emit == Output::Ir ? "overlap" : "fuse",
                                dsx::getDumpDir()};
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
      dsx::buildPipeline(manager, pipeline);
    if (generates)
      manager.addPass(dsx::createEmitPass(out, emit,
                                          {target, kernelCache, libdevice},
                                          dsx::getBatchSizes(options)));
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
    return dsx::getHostId() + "\n";
  if (std::optional<std::string> cluster = dsx::showCluster())
    return cluster;
  dsx::proto::Options options = dsx::readOptionFlags();
  bool plans = dsx::wantsPlanner(emit == Output::Plan);
  if (!plans) {
    dsx::completeOptions(options);
    dsx::completeRates(options);
  }
  bool wantsPipeline =
      plans || dsx::hasOptionFlags() || emit.getNumOccurrences();
  if (verifyOnly && wantsPipeline)
    fail("--verify-only compiles nothing, so it takes no other dsx flag");
  std::unique_ptr<llvm::MemoryBuffer> input = readModel(inputPath);
  if (!input)
    return std::nullopt;
  if (emit == Output::Plan)
    return dsx::writePlans(*input, registry, options, dsx::getDumpDir());
  if (plans)
    options = dsx::chooseOptions(*input, registry, options);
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
  dsx::registerPasses();
  dsx::registerOptionFlags();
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
