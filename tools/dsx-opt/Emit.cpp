// Runs codegen as a pass, so that it shares mlir-opt's diagnostics and timing.

#include "tools/dsx-opt/Emit.h"

#include "codegen/Listing.h"
#include "codegen/ProgramWriter.h"
#include "codegen/gpu/PtxCompiler.h"
#include "codegen/kernel/Lowering.h"
#include "passes/analysis/Liveness.h"
#include "runtime/program/Error.h"
#include "runtime/program/ProgramFile.h"

using namespace mlir;

namespace dsx {
namespace {

class EmitPass : public PassWrapper<EmitPass, OperationPass<ModuleOp>> {
public:
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(EmitPass)

  EmitPass(llvm::raw_ostream &out, Output output, CodegenOptions options)
      : out(out), output(output), options(std::move(options)) {}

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
      printReport(*program, out);
    else if (output == Output::Ptx)
      out << program->ptx();
    else
      out << encodeProgram(*program);
    // mlir-opt goes on to verify and print the module, which nobody reads.
    getOperation().getBody()->clear();
  }

private:
  llvm::raw_ostream &out;
  Output output;
  CodegenOptions options;
};

} // namespace

Measure makeMeasure(const Target &target) {
  return [target](ModuleOp module, ArrayRef<int64_t> sizes,
                  bool accumulates) -> FailureOr<std::vector<Demand>> {
    std::optional<proto::Program> program =
        writeProgram(module, {target, "", "", /*outline=*/true});
    if (!program)
      return failure();
    std::vector<int64_t> symbols(sizes.begin(), sizes.end());
    symbols.resize(std::max<size_t>(sizes.size(), program->symbols()),
                   typicalSize);
    try {
      return countDemands(*program, symbols, accumulates);
    } catch (const Error &error) {
      return emitError(module.getLoc(), error.what());
    }
  };
}

std::unique_ptr<Pass> createEmitPass(llvm::raw_ostream &out, Output output,
                                     CodegenOptions options) {
  return std::make_unique<EmitPass>(out, output, std::move(options));
}

} // namespace dsx
