// Runs codegen as a pass, so that it shares mlir-opt's diagnostics and timing.

#include "tools/dsx-opt/Emit.h"

#include "codegen/Listing.h"
#include "codegen/ProgramWriter.h"
#include "codegen/gpu/PtxCompiler.h"
#include "codegen/kernel/Lowering.h"
#include "planner/Outline.h"
#include "runtime/program/Error.h"
#include "runtime/program/ProgramFile.h"

using namespace mlir;

namespace dsx {
namespace {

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
    } catch (const Error &error) {
      emitError(getOperation().getLoc(), error.what());
      signalPassFailure();
    }
  }

  llvm::raw_ostream &out;
  Output output;
  CodegenOptions options;
  std::vector<int64_t> hints;
};

} // namespace

std::unique_ptr<Pass> createEmitPass(llvm::raw_ostream &out, Output output,
                                     CodegenOptions options,
                                     ArrayRef<int64_t> hints) {
  return std::make_unique<EmitPass>(out, output, std::move(options), hints);
}

} // namespace dsx
