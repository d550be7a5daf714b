// The order of the passes, in named phases.

#pragma once

#include "runtime/program/Demand.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/LogicalResult.h"

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace mlir {
class ModuleOp;
class OpPassManager;
} // namespace mlir

namespace dsx {

namespace proto {
class Options;
} // namespace proto

/// Tells what each rank of a fused module's pipeline would hold, at these
/// values of the symbols, in a step of one micro-batch or one that
/// `accumulates`.
using Measure = std::function<llvm::FailureOr<std::vector<Demand>>(
    mlir::ModuleOp, llvm::ArrayRef<int64_t> sizes, bool accumulates)>;

/// Options that have already been checked.
struct PipelineOptions {
  int64_t zero = 0;
  int64_t dataRanks = 1;
  /// The data ranks that state is split over, each with its sequence ranks.
  int64_t shards = 1;
  int64_t pipelineRanks = 1;
  int64_t sequenceRanks = 1;
  int64_t tensorRanks = 1;
  int64_t expertRanks = 1;
  /// These two are 0 or 1: ring attention, and a transport that moves data
  /// while the rank computes.
  int64_t ring = 0;
  int64_t backgroundTransport = 0;
  std::string schedule = "1f1b";
  /// 0 leaves the choice to the passes.
  int64_t microBatches = 0;
  std::vector<std::string> cutAt;
  bool onGpu = false;
  /// "bf16" or "fp16"; empty for the model's own.
  std::string precision;
  /// 0 leaves the choice to the passes.
  int64_t bucketBytes = 0;
  /// 0 for no budget.
  int64_t memoryBudget = 0;
  std::string recompute = "auto";
  /// The values of the symbols that memory is planned for.
  std::vector<int64_t> batchSizes;
  /// That of an earlier program, if this one is to follow it.
  std::vector<int64_t> memoryPlan;
  Measure measure;
  /// These nine are 0 or 1. The first says that there is a place to offload to.
  int64_t canOffload = 0;
  int64_t offloadOptimizer = 0;
  int64_t offloadParameters = 0;
  int64_t offloadActivations = 0;
  int64_t fp8Comm = 0;
  int64_t fp8Matmul = 0;
  int64_t hostCopy = 0;
  int64_t commHook = 0;
  int64_t localGradients = 0;
  /// Codecs; empty for none.
  std::string compressGrads;
  std::string compressWeights;
  /// These two are 0 if unknown.
  int64_t hostRanks = 0;
  int64_t linkBytes = 0;
  std::vector<int64_t> sizeHints;
  /// The outputs that a gradient arrives for, if not all.
  std::optional<std::vector<int64_t>> cotangents;
  /// "overlap" leaves partitioned IR, and "fuse" what code is generated from.
  std::string lastPhase = "overlap";
  /// Where to write the IR after each phase, if anywhere.
  std::string dumpDir;

  bool plansMemory() const { return memoryBudget > 0 || recompute == "full"; }
  bool compresses() const {
    return fp8Comm || !compressGrads.empty() || !compressWeights.empty();
  }
};

/// From a checked message. It sets no `measure`.
PipelineOptions makePipelineOptions(const proto::Options &message);

/// Adds the pipeline. It skips the phases that its input has been through, and
/// given only default options it goes on with those that the input records.
void buildPipeline(mlir::OpPassManager &manager,
                   const PipelineOptions &options);

/// Makes each pass available as a flag.
void registerPasses();

} // namespace dsx
