// Sets the order of the passes, and dumps the IR between phases.

#include "passes/Pipeline.h"

#include "options/Effects.h"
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
constexpr llvm::StringLiteral plannedPhase = "memory";

struct Phase {
  StringRef name;
  OpPassManager passes{ModuleOp::getOperationName()};
};

template <typename... Passes>
void addPhase(std::vector<Phase> &phases, StringRef name, Passes... passes) {
  Phase &phase = phases.emplace_back(Phase{name});
  ((passes ? phase.passes.addPass(std::move(passes)) : void()), ...);
}

/// Those for messages within groups that each span `ranks` ranks of the job.
std::string formatRates(proto::Rates rates, int64_t ranks) {
  if (rates.has_network() && ranks > rates.ranks_per_host())
    *rates.mutable_link() = rates.network();
  return rates.ShortDebugString();
}

int64_t countRanks(const proto::Options &options) {
  return int64_t{options.dp()} * options.pp() * options.sp() * options.tp();
}

void addLayoutPhases(std::vector<Phase> &phases,
                     const proto::Options &options) {
  auto hints = llvm::to_vector(options.size_hints());
  // Codes are ordinary parameters to all that follows.
  addPhase(phases, "inline", createInlineBlocks(), createDequantizeWeights());
  // Masks and repeated heads are matched in their simplified form, and leave
  // dead ops behind.
  addPhase(
      phases, "simplify", createSimplify(),
      createRecognizeAttention({.documentLength = options.document_length()}),
      createSimplify());
  // Before bucketing, which has to know the type that weights are read in.
  bool mixed = options.has_precision();
  addPhase(phases, "precision",
           mixed ? createSetPrecision({.precision = options.precision()})
                 : nullptr,
           mixed ? createSimplify() : nullptr,
           createReportAttention({.gpu = isOnGpu(options)}),
           options.reproducible() ? createPinRounding() : nullptr);
  // After the precision, so that 16-bit values travel. Sequences come before
  // tensors, which cut their pieces again, and attention is spread after both,
  // since it shares out the heads that tp has left.
  int64_t dp = options.dp(), sp = options.sp(), tp = options.tp();
  bool splits = sp * tp * options.ep() > 1;
  // Ranks share out the packed row, but a pipeline's messages cannot have a
  // measured size.
  bool packs = options.pp() == 1 && skipsTokens(options);
  addPhase(phases, "sharding", packs ? createPackTokens() : nullptr,
           createSequenceParallel(
               {.ranks = sp, .ring = options.sp_mode() == "ring"}),
           sp > 1 ? createSimplify() : nullptr,
           createTensorParallel({.ranks = tp}), createSpreadAttention(),
           splits ? createSimplify() : nullptr,
           mayOverlapTp(options)
               ? createDomino({.rates = formatRates(options.rates(), tp),
                               .hints = hints})
               : nullptr,
           createExpertParallel({.ranks = options.ep()}),
           splits ? createSimplify() : nullptr);
  // Costs depend on the precision, and no bucket may span stages by chance.
  addPhase(phases, "stages",
           createCutStages(
               {.ranks = options.pp(),
                .schedule = options.schedule(),
                .cutAt = llvm::to_vector(options.cut_at()),
                .rates = formatRates(options.rates(), countRanks(options)),
                .hints = hints}));
  // Bucket first: a rank owns a slice of a bucket, not of each tensor.
  int64_t shards = options.has_shard_size() ? options.shard_size() : dp;
  int64_t slices = options.zero() ? shards * sp : 1;
  auto bytes = static_cast<int64_t>(
      std::clamp(options.bucket_mb() * 0x1p20, 1.0, 0x1p60));
  // The granule is a codec's widest block, for each rank that adds up a part.
  addPhase(
      phases, "bucket",
      createBucketState({.bucketBytes = options.has_bucket_mb() ? bytes : 0,
                         .shards = slices,
                         .linkBytes = options.link_bytes(),
                         .granule = compresses(options) ? 256 * dp * sp : 0}));
  addPhase(
      phases, "data-parallel",
      createDataParallel({.ranks = dp, .shards = slices > 1 ? shards : 0}));
  addPhase(phases, "zero",
           slices > 1 ? createZero({.stage = options.zero()}) : nullptr);
}

SplitCollectivesOptions chooseHops(const proto::Options &options) {
  bool hostCopy = options.has_host_copy()
                      ? options.host_copy()
                      : options.has_compress_weights() && options.zero() == 3 &&
                            options.pp() == 1;
  // NCCL follows the topology by itself, but it cannot compress between hops.
  bool splits = !isOnGpu(options) || compresses(options) || hostCopy;
  return {.hostRanks = splits ? options.host_ranks() : 0,
          .hostCopy = hostCopy,
          .copyWeights = options.fp8_comm() || options.has_compress_weights()};
}

/// A trial is only measured, so it goes unchecked.
std::vector<Phase> getPhases(const proto::Options &options,
                             const MemoryPlan &plan, bool isTrial = false) {
  std::vector<Phase> phases;
  addLayoutPhases(phases, options);
  // Cut after ZeRO, so that gathered weights are not saved for the backward.
  // Specialise last, so that every backward has the same forward and order.
  // Collect after the last split: a running sum must not be saved in between.
  // Chunk before the order is set: a chunk's gradients are complete later.
  // Matmuls that change places leave a gather nothing to run under, so on a
  // GPU and under Domino they stay.
  auto sizes = llvm::to_vector(plan.sizes);
  // Chunks, and the passes that reshape sums for a kernel's sake, would round
  // differently from one layout to the next. Inspected gradients stay packed.
  bool reorders = !options.reproducible(), inspects = options.inspect();
  bool verifies = !isTrial && !inspects;
  // The logits are chunked right before the split, or what their backward
  // computes again would be merged with the forward's.
  addPhase(phases, plannedPhase,
           reorders ? createChunkLogits({.defers = options.defer_logits() &&
                                                   options.pp() == 1,
                                         .skips = skipsTokens(options),
                                         .rows = plan.chunkRows,
                                         .hints = sizes})
                    : nullptr,
           createSplitPhases(
               {.level = plan.level,
                .checkpoints = options.recompute() != "none",
                .resends =
                    sharesMemoryPlan(options) || options.recompute() == "full",
                .rates = formatRates(options.rates(),
                                     int64_t{options.sp()} * options.tp()),
                .hints = sizes}),
           plan.chunkRows && reorders
               ? createChunk({.rows = plan.chunkRows, .hints = sizes})
               : nullptr,
           createKeepGathered(),
           mayOverlapTp(options) ? nullptr : createDelayWeightGrads(),
           isOnGpu(options) || mayOverlapTp(options) ? nullptr
                                                     : createOrderProducts(),
           createOrderCollectives(),
           createSpecializeBackward({.all = !options.has_cotangents(),
                                     .outputs = llvm::to_vector_of<int64_t>(
                                         options.cotangents().indices())}),
           createSplitWeightGrads(),
           inspects                 ? nullptr
           : options.reproducible() ? createBinGradients()
                                    : createCollectGradients(),
           createExpandUpdate(), createSimplify(),
           createOffload({.optimizer = plan.offloadOptimizer,
                          .parameters = plan.offloadParameters,
                          .activations = plan.offloadActivations}));
  // Overlap needs the final set of collectives, and each hop as one. Matmuls
  // change last, so that they are still there to put under collectives. A
  // layer's matmuls for its input come in a row, and so do those for its
  // weights, so a GPU needs two buckets of each kind under way to keep its link
  // busy. The owners of an update's matrices set the order of their own
  // collectives, which bounds the memory in flight.
  bool averages = options.averaging() == "gradients" &&
                  !options.local_gradients() && !options.comm_hook();
  addPhase(
      phases, "overlap", createStartMoves(),
      averages ? nullptr
               : createReplaceAveraging({.hook = options.comm_hook()}),
      compresses(options)
          ? createChooseCodecs({.fp8 = options.fp8_comm(),
                                .weights = options.compress_weights(),
                                .gradients = options.has_reduce_dtype()
                                                 ? options.reduce_dtype()
                                                 : options.compress_grads()})
          : nullptr,
      createSplitCollectives(chooseHops(options)), createOverlapActivations(),
      createOverlap({.depth = isOnGpu(options) ? 2 : 1}),
      createAssignOwners({.rank = options.rank()}),
      options.fp8_matmul() ? createFp8Matmul({.native = isOnGpu(options)})
                           : nullptr,
      createScheduleStages(
          {.microBatches = options.microbatches(),
           .rates = formatRates(options.rates(), countRanks(options)),
           .hints = llvm::to_vector(options.size_hints())}),
      verifies ? createVerify() : nullptr,
      verifies ? createVerifyPipeline() : nullptr);
  // Fuse last: no other pass has to look inside a fusion. Codecs take layouts
  // on trust, so they come after the first check.
  // A codec takes the master weights. Ops are inspected as the model has them,
  // before they are expanded.
  bool narrows = !options.fp8_comm() && !options.has_compress_weights();
  addPhase(phases, "fuse",
           inspects                   ? createInspectValues()
           : options.detect_anomaly() ? createSampleGradients()
                                      : nullptr,
           createExpandCodecs(),
           narrows ? createNarrowWeights({.all = !options.has_memory_budget()})
                   : nullptr,
           createExpandLosses(), createExpandDequantize(),
           createExpandConvolutions(),
           reorders ? createMergePermutations() : nullptr, createSimplify(),
           createDistributeConcats(), createRefineShapes(), createSimplify(),
           reorders ? createSumColumnsByRows() : nullptr, createFuse(),
           verifies ? createVerify() : nullptr,
           verifies ? createVerifyPipeline() : nullptr);
  return phases;
}

/// Takes a module from the planned phase to the end, or through that alone.
LogicalResult tryPlan(ModuleOp module, const proto::Options &options,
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
    proto::Options &given = options.given;
    std::vector<Phase> phases = getPhases(given, {});
    auto names =
        llvm::map_to_vector(phases, [](Phase &phase) { return phase.name; });
    size_t next = 0;
    if (auto done = module->getAttrOfType<StringAttr>(phaseAttrName)) {
      next = llvm::find(names, done.getValue()) - names.begin() + 1;
      if (next > names.size())
        return emitError(module.getLoc())
               << "unknown phase " << done
               << "; an IR dump belongs to the dsx version that wrote it";
    } else if (failed(dump(0, "model"))) {
      return failure();
    }
    if (failed(resumeOptions(module, ArrayRef(names).take_front(next), given)))
      return failure();
    phases = getPhases(given, {});
    size_t end = llvm::find(names, options.lastPhase) - names.begin() + 1;
    for (; next < end; ++next) {
      if (phases[next].name == plannedPhase) {
        std::optional<MemoryPlan> plan =
            planMemory(module, given, options.measure,
                       [&](ModuleOp copy, const MemoryPlan &tried, bool toEnd) {
                         return tryPlan(copy, given, tried, toEnd);
                       });
        if (!plan)
          return failure();
        phases = getPhases(given, *plan);
      }
      Phase &phase = phases[next];
      if (failed(runPipeline(phase.passes, module)))
        return failure();
      module->setAttr(phaseAttrName,
                      StringAttr::get(&getContext(), phase.name));
      module->setAttr(optionsAttrName, recordOptions(given, &getContext()));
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

std::vector<int64_t> getBatchSizes(const proto::Options &options) {
  const auto &sizes = options.batch_sizes().empty() ? options.size_hints()
                                                    : options.batch_sizes();
  return {sizes.begin(), sizes.end()};
}

void buildPipeline(OpPassManager &manager, const PipelineOptions &options) {
  manager.addPass(std::make_unique<PipelinePass>(options));
}

void registerPasses() {
  registerDsxPasses();
  registerCSEPass();
}

} // namespace dsx
