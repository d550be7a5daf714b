// Spells out what the Options message leaves to defaults.

#include "passes/Pipeline.h"

#include "options/Checks.h"
#include "runtime/program/Target.h"

#include "llvm/ADT/STLExtras.h"

namespace dsx {
namespace {

void readCompression(const proto::Options &message, PipelineOptions &options) {
  options.fp8Comm = message.fp8_comm();
  options.fp8Matmul = message.fp8_matmul();
  options.compressGrads = message.compress_grads();
  options.compressWeights = message.compress_weights();
  options.commHook = message.comm_hook();
  options.localGradients =
      message.local_gradients() ||
      (message.has_averaging() && message.averaging() != "gradients");
  options.hostCopy = message.has_host_copy()
                         ? message.host_copy()
                         : message.has_compress_weights() &&
                               message.zero() == 3 && message.pp() < 2;
  // NCCL follows the topology by itself, but it cannot compress between hops.
  if (!options.onGpu || options.compresses() || options.hostCopy)
    options.hostRanks = message.host_ranks();
  options.linkBytes = message.link_bytes();
}

void readMemory(const proto::Options &message, PipelineOptions &options) {
  options.memoryBudget = parseByteSize(message.memory_budget()).value_or(0);
  if (message.has_recompute())
    options.recompute = message.recompute();
  // The CPU's own memory is the host's.
  options.canOffload =
      message.has_offload_dir() ||
      (options.onGpu && (options.memoryBudget || !message.offload().empty()));
  auto asks = [&](const char *part) {
    return options.canOffload && llvm::is_contained(message.offload(), part);
  };
  options.offloadOptimizer = asks("optimizer");
  options.offloadParameters = asks("parameters");
  options.offloadActivations = asks("activations");
  llvm::append_range(options.batchSizes, message.batch_sizes().empty()
                                             ? message.size_hints()
                                             : message.batch_sizes());
  llvm::append_range(options.memoryPlan, message.memory_plan());
}

} // namespace

PipelineOptions makePipelineOptions(const proto::Options &message) {
  PipelineOptions options;
  options.zero = message.zero();
  options.dataRanks = message.dp();
  if (options.zero)
    options.shards =
        message.has_shard_size() ? message.shard_size() : message.dp();
  options.pipelineRanks = std::max(message.pp(), 1);
  options.sequenceRanks = std::max(message.sp(), 1);
  options.tensorRanks = std::max(message.tp(), 1);
  options.expertRanks = std::max(message.ep(), 1);
  options.ring = message.sp_mode() == "ring";
  if (message.has_schedule())
    options.schedule = message.schedule();
  options.microBatches = message.microbatches();
  llvm::append_range(options.cutAt, message.cut_at());
  if (message.has_bucket_mb())
    options.bucketBytes = static_cast<int64_t>(
        std::clamp(message.bucket_mb() * 0x1p20, 1.0, 0x1p60));
  llvm::append_range(options.sizeHints, message.size_hints());
  if (message.has_cotangents())
    llvm::append_range(options.cotangents.emplace(),
                       message.cotangents().indices());
  options.precision = message.precision();
  options.onGpu =
      parseTarget(message).value_or(Target()).kind != Target::Kind::Cpu;
  options.backgroundTransport =
      options.tensorRanks > 1 &&
      (options.onGpu || message.background_transport());
  readCompression(message, options);
  readMemory(message, options);
  return options;
}

} // namespace dsx
