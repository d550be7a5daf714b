// Runs codegen as a pass, so that it shares mlir-opt's diagnostics and timing.

#include "tools/dsx-opt/Emit.h"

#include "codegen/Listing.h"
#include "codegen/ProgramWriter.h"
#include "codegen/host/HostCompiler.h"
#include "runtime/program/ProgramFile.h"

using namespace mlir;

namespace dsx {
namespace {

class EmitPass : public PassWrapper<EmitPass, OperationPass<ModuleOp>> {
public:
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(EmitPass)

  EmitPass(llvm::raw_ostream &out, bool listing, std::string kernelCache)
      : out(out), listing(listing), kernelCache(std::move(kernelCache)) {}

  StringRef getName() const override { return "Emit"; }

  void getDependentDialects(DialectRegistry &registry) const override {
    registerKernelDialects(registry);
  }

  void runOnOperation() override {
    std::optional<proto::Program> program =
        writeProgram(getOperation(), kernelCache);
    if (!program)
      return signalPassFailure();
    if (listing)
      printListing(*program, out);
    else
      out << encodeProgram(*program);
    // mlir-opt goes on to verify and print the module, which nobody reads.
    getOperation().getBody()->clear();
  }

private:
  llvm::raw_ostream &out;
  bool listing;
  std::string kernelCache;
};

} // namespace

std::unique_ptr<Pass> createEmitPass(llvm::raw_ostream &out, bool listing,
                                     std::string kernelCache) {
  return std::make_unique<EmitPass>(out, listing, std::move(kernelCache));
}

} // namespace dsx
