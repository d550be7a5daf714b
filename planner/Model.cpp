// The phases up to the precision are the same for all configurations, and run
// once.

#include "planner/Model.h"

#include "passes/Passes.h"
#include "passes/analysis/GradientFlow.h"
#include "passes/analysis/Liveness.h"
#include "planner/Outline.h"
#include "runtime/program/Error.h"

#include "mlir/Pass/PassManager.h"

using namespace mlir;

namespace dsx {
namespace {

/// Passes report on the thread that runs them.
thread_local std::string firstError;

LogicalResult keepError(Diagnostic &diagnostic) {
  if (diagnostic.getSeverity() == DiagnosticSeverity::Error &&
      firstError.empty()) {
    std::string place = describe(diagnostic.getLocation());
    firstError = place + (place.empty() ? "" : ": ") + diagnostic.str();
  }
  return success();
}

[[noreturn]] void throwError() { fail(std::exchange(firstError, "")); }

void runUpTo(ModuleOp module, const std::string &phase,
             PipelineOptions options) {
  options.lastPhase = phase;
  PassManager manager(module.getContext(), ModuleOp::getOperationName());
  buildPipeline(manager, options);
  if (failed(manager.run(module)))
    throwError();
}

void keepLoss(FuncOp step) {
  auto cotangents = llvm::to_vector(step.getOps<CotangentOp>());
  auto *loss = llvm::find_if(
      cotangents, [](CotangentOp op) { return shapeOf(op).empty(); });
  if (loss == cotangents.end())
    return;
  for (OutputOp output : llvm::to_vector(step.getOps<OutputOp>()))
    output.getIndex() == loss->getIndex() ? output.setIndex(0) : output.erase();
  loss->setIndex(0);
  DenseSet<Value> absent;
  for (CotangentOp cotangent : cotangents)
    if (cotangent != *loss)
      absent.insert(cotangent);
  // The first cotangent marks the start of the backward.
  if (loss != cotangents.begin())
    (*loss)->moveBefore(cotangents.front());
  dropAbsentGradients(step, std::move(absent));
}

/// A quantized one counts in place of its parts.
int64_t countParameters(ModuleOp module) {
  SymbolTable symbols(module);
  int64_t count = 0;
  for (ParameterOp parameter : module.getOps<ParameterOp>()) {
    auto whole =
        symbols.lookup<ParameterOp>(parameter.getSymName().rsplit('.').first);
    if (!whole || !whole.getCodec() || whole == parameter)
      count += parameter.getType().getMostElements();
  }
  return count;
}

} // namespace

Model::Model(ModuleOp module, const proto::Options &options, bool lossOnly,
             const std::string &dumpDir)
    : handler(module.getContext(), keepError), whole(module.clone()),
      sampled(module.clone()) {
  auto step = module.lookupSymbol<FuncOp>("step");
  if (!step || !module->hasAttr(formatAttrName) ||
      module->hasAttr(phaseAttrName) || !module.getOps<BucketOp>().empty())
    fail("a plan needs a model as dsx.export writes it, before any pass");
  readInputs(step, llvm::to_vector(options.size_hints()));
  parameters = countParameters(module);
  copies = sampleLayers(*sampled);
  for (ModuleOp each : {*whole, *sampled}) {
    PipelineOptions shared;
    if (options.has_precision())
      shared.given.set_precision(options.precision());
    shared.given.set_document_length(options.document_length());
    shared.given.set_reproducible(options.reproducible());
    shared.dumpDir = each == *whole ? dumpDir : "";
    runUpTo(each, "inline", shared);
    if (lossOnly)
      keepLoss(each.lookupSymbol<FuncOp>("step"));
    runUpTo(each, "precision", shared);
  }
  survey();
}

void Model::readInputs(FuncOp step, ArrayRef<int64_t> hints) {
  std::optional<uint64_t> first;
  for (InputOp input : step.getOps<InputOp>()) {
    for (Size size : shapeOf(input))
      size.evaluate([&](int64_t symbol) {
        symbols = std::max(symbols, symbol + 1);
        return typicalSize;
      });
    if (input.getShared() || shapeOf(input).empty() ||
        (first && *first < input.getIndex()))
      continue;
    first = input.getIndex();
    Size rows = shapeOf(input).front();
    fixedRows = std::max<int64_t>(estimate(rows, hints), 1);
    rowSymbol.reset();
    for (int64_t symbol = 0; symbol < symbols; ++symbol)
      if (rows == Size::symbol(symbol))
        rowSymbol = symbol;
  }
  for (CallOp call : step.getOps<CallOp>())
    handed = llvm::map_to_vector(call.getOutputs(),
                                 [](Value value) { return typeOf(value); });
}

void Model::survey() {
  whole->walk([&](Operation *op) {
    ++ops;
    matmuls += isa<MatmulOp, GroupedMatmulOp, AtenOp, EagerOp>(op);
    // Some models write attention out, as matmuls of batches of matrices.
    attends |= isa<AttentionOp, ScanOp>(op) ||
               (isa<MatmulOp>(op) && shapeOf(op->getResult(0)).size() > 2);
    if (auto grouped = dyn_cast<GroupedMatmulOp>(op))
      experts =
          std::max(experts, estimate(shapeOf(grouped.getCounts())[0], {}));
  });
}

proto::Program Model::compile(Extent extent, const proto::Options &options,
                              const std::string &dumpDir) const {
  OwningOpRef<ModuleOp> copy =
      (extent == Extent::Whole ? whole.get() : sampled.get()).clone();
  std::optional<proto::Program> program =
      compileOutline(*copy, options, dumpDir);
  if (!program)
    throwError();
  return std::move(*program);
}

int64_t Model::countHandedBytes(ArrayRef<int64_t> values) const {
  int64_t bytes = 0;
  for (TensorType type : handed)
    bytes += estimateBytes(type, values);
  return bytes;
}

} // namespace dsx
