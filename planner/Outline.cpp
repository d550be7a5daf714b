// Joins the passes to codegen, for the memory plan and for the planner.

#include "planner/Outline.h"

#include "codegen/ProgramWriter.h"
#include "passes/analysis/Liveness.h"
#include "runtime/program/Error.h"

#include "mlir/Pass/PassManager.h"

using namespace mlir;

namespace dsx {

std::vector<int64_t> completeSymbols(const proto::Program &program,
                                     ArrayRef<int64_t> hints) {
  std::vector<int64_t> symbols(hints.begin(), hints.end());
  symbols.resize(std::max<size_t>(hints.size(), program.symbols()),
                 typicalSize);
  return symbols;
}

Measure makeMeasure(const Target &target) {
  return [target](ModuleOp module, ArrayRef<int64_t> sizes,
                  bool accumulates) -> FailureOr<std::vector<MemoryUsage>> {
    std::optional<proto::Program> program =
        writeProgram(module, {target, "", "", /*outline=*/true});
    if (!program)
      return failure();
    try {
      return countMemoryUsage(*program, completeSymbols(*program, sizes),
                              accumulates);
    } catch (const Error &error) {
      return emitError(module.getLoc(), error.what());
    }
  };
}

FailureOr<proto::Program> compileOutline(ModuleOp module,
                                         const proto::Options &options,
                                         const std::string &dumpDir) {
  Target target = parseTarget(options).value_or(Target());
  PassManager manager(module.getContext(), ModuleOp::getOperationName());
  manager.enableVerifier(false);
  buildPipeline(manager, {options, makeMeasure(target), "fuse", dumpDir});
  if (failed(manager.run(module)))
    return failure();
  return writeProgram(module, {target, "", "", /*outline=*/true});
}

} // namespace dsx
