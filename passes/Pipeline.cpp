// Sets the order of the passes, and dumps the IR between phases.

#include "passes/Pipeline.h"

#include "passes/Passes.h"
#include "passes/RecordedOptions.h"
#include "passes/memory/MemoryPlan.h"

#include "mlir/Pass/PassManager.h"
#include "mlir/Support/FileUtilities.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/ToolOutputFile.h"

using namespace mlir;

namespace dsx {
namespace {

#define GEN_PASS_REGISTRATION
#include "passes/Passes.h.inc"

/// The first that depends on the memory plan.
constexpr llvm::StringLiteral plannedPhase = "split";

struct Phase {
  StringRef name;
  OpPassManager passes{ModuleOp::getOperationName()};
};

template <typename... Passes>
void addPhase(std::vector<Phase> &phases, StringRef name, Passes... passes) {
  Phase &phase = phases.emplace_back(Phase{name});
  ((passes ? phase.passes.addPass(std::move(passes)) : void()), ...);
}

/// A trial is only measured, so it goes unchecked.
std::vector<Phase> getPhases(const PipelineOptions &options,
                             const MemoryPlan &plan, bool isTrial = false) {
  std::vector<Phase> phases;
  auto hints = llvm::to_vector(options.sizeHints);
  addPhase(phases, "inline", createInlineBlocks());
  // Masks and repeated heads are matched in their simplified form, and leave
  // dead ops behind.
  addPhase(phases, "simplify", createSimplify(), createRecognizeAttention(),
           createSimplify());
  // Before bucketing, which has to know the type that weights are read in.
  bool mixed = !options.precision.empty();
  addPhase(phases, "precision",
           mixed ? createSetPrecision({options.precision}) : nullptr,
           mixed ? createSimplify() : nullptr);
  // After the precision, so that 16-bit values travel. Sequences come before
  // tensors, which cut their pieces again, and attention is spread after both,
  // since it shares out the heads that tp has left.
  bool splits =
      options.sequenceRanks * options.tensorRanks * options.expertRanks > 1;
  addPhase(phases, "partition",
           createSequenceParallel({options.sequenceRanks, options.ring != 0}),
           options.sequenceRanks > 1 ? createSimplify() : nullptr,
           createTensorParallel({options.tensorRanks}), createSpreadAttention(),
           splits ? createSimplify() : nullptr,
           options.backgroundTransport ? createDomino({options.onGpu, hints})
                                       : nullptr,
           createExpertParallel({options.expertRanks}),
           splits ? createSimplify() : nullptr);
  // Costs depend on the precision, and no bucket may span stages by chance.
  addPhase(phases, "stages",
           createCutStages({static_cast<int>(options.pipelineRanks),
                            options.schedule, llvm::to_vector(options.cutAt),
                            options.onGpu, hints}));
  // Bucket first: a rank owns a slice of a bucket, not of each tensor.
  int64_t slices = options.zero ? options.shards * options.sequenceRanks : 1;
  // A codec's widest block, for each rank that adds up a part.
  int64_t granule = options.compresses()
                        ? 256 * options.dataRanks * options.sequenceRanks
                        : 0;
  addPhase(phases, "bucket",
           createBucketState(
               {options.bucketBytes, slices, options.linkBytes, granule}));
  addPhase(
      phases, "data-parallel",
      createDataParallel({options.dataRanks, slices > 1 ? options.shards : 0}));
  addPhase(phases, "zero",
           slices > 1 ? createZero({static_cast<int>(options.zero)}) : nullptr);
  // Cut after ZeRO, so that gathered weights are not saved for the backward.
  // Specialise last, so that every backward has the same forward and order.
  // Collect after the last split: a running sum must not be saved in between.
  // Chunk before the order is set: a chunk's gradients are complete later.
  // Products that change places leave a gather nothing to run under, so on a
  // GPU and under Domino they stay.
  auto sizes = llvm::to_vector(plan.sizes);
  addPhase(
      phases, plannedPhase,
      createSplitPhases(
          {plan.level, options.recompute != "none", options.onGpu, sizes}),
      plan.chunkRows ? createChunk({plan.chunkRows, sizes}) : nullptr,
      createKeepGathered(),
      options.onGpu || options.backgroundTransport ? nullptr
                                                   : createOrderProducts(),
      createOrderCollectives(),
      createSpecializeBackward(
          {!options.cotangents, llvm::to_vector(options.cotangents.value_or(
                                    std::vector<int64_t>()))}),
      createSplitWeightGrads(), createCollectGradients(), createExpandUpdate(),
      createSimplify(),
      createOffload({plan.offloadOptimizer, plan.offloadParameters,
                     plan.offloadActivations}));
  // Overlap needs the final set of collectives, and each hop as one. Products
  // change last, so that they are still there to put under collectives.
  addPhase(phases, "overlap", createStartMoves(),
           options.localGradients || options.commHook
               ? createReplaceAveraging({options.commHook != 0})
               : nullptr,
           options.compresses() ? createChooseCodecs({options.fp8Comm != 0,
                                                      options.compressWeights,
                                                      options.compressGrads})
                                : nullptr,
           createSplitCollectives(
               {options.hostRanks, options.hostCopy != 0,
                options.fp8Comm || !options.compressWeights.empty()}),
           createOverlapActivations(), createOverlap(),
           options.fp8Matmul ? createFp8Matmul({options.onGpu}) : nullptr,
           createScheduleStages({options.microBatches, options.onGpu, hints}),
           isTrial ? nullptr : createVerify(),
           isTrial ? nullptr : createVerifyPipeline());
  // Fuse last: no other pass has to look inside a fusion. Codecs take layouts
  // on trust, so they come after the first check.
  addPhase(phases, "fuse", createExpandCodecs(), createExpandLosses(),
           createSimplify(), createDistributeConcats(), createRefineShapes(),
           createSimplify(), createFuse(), isTrial ? nullptr : createVerify(),
           isTrial ? nullptr : createVerifyPipeline());
  return phases;
}

/// Takes a module from the planned phase to the end, or through that alone.
LogicalResult tryPlan(ModuleOp module, const PipelineOptions &options,
                      const MemoryPlan &plan, bool toEnd) {
  bool begun = false;
  for (const Phase &phase : getPhases(options, plan, /*isTrial=*/true)) {
    begun = phase.name == plannedPhase || (begun && toEnd);
    if (!begun)
      continue;
    PassManager manager(module.getContext(), ModuleOp::getOperationName());
    static_cast<OpPassManager &>(manager) = phase.passes;
    manager.enableVerifier(false);
    if (failed(manager.run(module)))
      return failure();
  }
  return success();
}

class PipelinePass : public PassWrapper<PipelinePass, OperationPass<ModuleOp>> {
public:
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(PipelinePass)

  explicit PipelinePass(PipelineOptions options)
      : options(std::move(options)) {}

  StringRef getName() const override { return "Pipeline"; }

  void runOnOperation() override {
    if (failed(runPhases()))
      signalPassFailure();
  }

private:
  LogicalResult runPhases() {
    ModuleOp module = getOperation();
    if (!module->hasAttr(formatAttrName))
      return emitError(module.getLoc())
             << "this is not a dsx model: the module has no " << formatAttrName
             << " attribute; write one with dsx.export";
    if (failed(resumeOptions(module, options)))
      return failure();
    std::vector<Phase> phases = getPhases(options, {});
    size_t next = 0;
    if (auto done = module->getAttrOfType<StringAttr>(phaseAttrName)) {
      auto found = llvm::find_if(
          phases, [&](const Phase &phase) { return done == phase.name; });
      if (found == phases.end())
        return emitError(module.getLoc())
               << "unknown phase " << done
               << "; an IR dump belongs to the dsx version that wrote it";
      next = found - phases.begin() + 1;
    } else if (failed(dump(0, "model"))) {
      return failure();
    }
    size_t end =
        std::ranges::find(phases, StringRef(options.lastPhase), &Phase::name) -
        phases.begin() + 1;
    for (; next < end; ++next) {
      if (phases[next].name == plannedPhase) {
        std::optional<MemoryPlan> plan =
            planMemory(module, options,
                       [&](ModuleOp copy, const MemoryPlan &tried, bool toEnd) {
                         return tryPlan(copy, options, tried, toEnd);
                       });
        if (!plan)
          return failure();
        phases = getPhases(options, *plan);
      }
      Phase &phase = phases[next];
      if (failed(runPipeline(phase.passes, module)))
        return failure();
      module->setAttr(phaseAttrName,
                      StringAttr::get(&getContext(), phase.name));
      module->setAttr(optionsAttrName, recordOptions(options, &getContext()));
      if (failed(dump(next + 1, phase.name)))
        return failure();
    }
    return success();
  }

  LogicalResult dump(size_t number, StringRef name) {
    if (options.dumpDir.empty())
      return success();
    // Opening the file reports a folder that could not be made.
    std::ignore = llvm::sys::fs::create_directories(options.dumpDir);
    std::string path =
        llvm::formatv("{0}/{1,0+2}-{2}.mlir", options.dumpDir, number, name);
    std::string error;
    std::unique_ptr<llvm::ToolOutputFile> file = openOutputFile(path, &error);
    if (!file)
      return emitError(UnknownLoc::get(&getContext()), error);
    getOperation()->print(file->os(),
                          OpPrintingFlags().enableDebugInfo().assumeVerified());
    file->keep();
    return success();
  }

  PipelineOptions options;
};

} // namespace

void buildPipeline(OpPassManager &manager, const PipelineOptions &options) {
  manager.addPass(std::make_unique<PipelinePass>(options));
}

void registerPasses() {
  registerDsxPasses();
  registerCSEPass();
}

} // namespace dsx
