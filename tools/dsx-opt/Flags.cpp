// Flags fill the same Options message as Python's keywords do.

#include "tools/dsx-opt/Flags.h"

#include "options/Checks.h"
#include "runtime/program/Error.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/CommandLine.h"

#include <google/protobuf/util/json_util.h>

namespace dsx {
namespace {

namespace cl = llvm::cl;

cl::OptionCategory category("dsx options");

enum class Stage : uint8_t { One = 1, Two, Three };
cl::list<Stage>
    stages(cl::desc("ZeRO stage:"), cl::cat(category),
           cl::values(clEnumValN(Stage::One, "zero1", "Split optimizer state"),
                      clEnumValN(Stage::Two, "zero2", "Also split gradients"),
                      clEnumValN(Stage::Three, "zero3", "Also split weights")));
cl::opt<int>
    dataRanks("dp", cl::cat(category),
              cl::desc("Data ranks (default: --ep, and at least 2 with ZeRO)"));
cl::opt<int>
    shardSize("shard-size", cl::cat(category),
              cl::desc("Split state within groups of this many ranks"));
cl::opt<int> pipelineRanks("pp", cl::cat(category),
                           cl::desc("Ranks in a pipeline (default: 1)"));
cl::opt<std::string>
    schedule("schedule", cl::cat(category),
             cl::desc("gpipe, 1f1b (the default), interleaved, zb or zbv"));
cl::opt<int>
    microBatches("microbatches", cl::cat(category),
                 cl::desc("Micro-batches in a step (default: twice --pp)"));
cl::list<std::string>
    cutAt("cut-at", cl::cat(category), cl::CommaSeparated,
          cl::desc("The module that each stage after the first starts with"));
cl::opt<int>
    sequenceRanks("sp", cl::cat(category),
                  cl::desc("Ranks that share a sequence (default: 1)"));
cl::opt<std::string> sequenceMode("sp-mode", cl::cat(category),
                                  cl::desc("ulysses (the default) or ring"));
cl::opt<int> tensorRanks("tp", cl::cat(category),
                         cl::desc("Ranks that share a layer (default: 1)"));
cl::opt<int>
    expertRanks("ep", cl::cat(category),
                cl::desc("Data ranks that share the experts (default: 1)"));
cl::opt<double>
    bucketMb("bucket-mb", cl::cat(category),
             cl::desc("The size that a bucket stays under, in MiB"));
cl::opt<std::string>
    memoryBudget("memory-budget", cl::cat(category),
                 cl::desc("Memory for each rank, such as 40GiB"));
cl::opt<std::string> recompute("recompute", cl::cat(category),
                               cl::desc("auto (the default), none or full"));
cl::list<std::string>
    offload("offload", cl::cat(category), cl::CommaSeparated,
            cl::desc("Any of optimizer, parameters and activations"));
cl::opt<std::string>
    offloadDir("offload-dir", cl::cat(category),
               cl::desc("Offload to a disk, and not to the host's memory"));
cl::list<int64_t> batchSizes(
    "batch-sizes", cl::cat(category), cl::CommaSeparated,
    cl::desc("The values of s0, s1, ... that memory is planned for"));
cl::opt<std::string>
    precision("precision", cl::cat(category),
              cl::desc("Compute in bf16 or fp16, with f32 master weights"));
cl::opt<bool>
    fp8Comm("fp8-comm", cl::cat(category),
            cl::desc("Send weights, activations and gradients as fp8"));
cl::opt<bool> fp8Matmul("fp8-matmul", cl::cat(category),
                        cl::desc("Give linear layers fp8 operands"));
cl::opt<std::string>
    compressGrads("compress-grads", cl::cat(category),
                  cl::desc("Send gradients as int8, int4 or loco"));
cl::opt<std::string> compressWeights("compress-weights", cl::cat(category),
                                     cl::desc("Send weights as int8"));
cl::opt<std::string>
    averaging("averaging", cl::cat(category),
              cl::desc("gradients (the default), decentralized or shift_one"));
cl::opt<int> hostRanks("host-ranks", cl::cat(category),
                       cl::desc("The ranks in each host (default: one host)"));
cl::opt<bool> hostCopy("host-copy", cl::cat(category),
                       cl::desc("Keep the backward's gathers within a host"));
cl::opt<std::string>
    target("target", cl::cat(category),
           cl::desc("cpu (the default), or a GPU such as cuda:sm_90"));
cl::opt<std::string>
    json("options", cl::cat(category),
         cl::desc("The Options message as JSON; other flags override it"));
cl::opt<std::string>
    dumpDir("dump-dir", cl::cat(category),
            cl::desc("Write the IR after each phase to this folder"));

void fillMemory(proto::Options &options) {
  if (memoryBudget.getNumOccurrences())
    options.set_memory_budget(memoryBudget);
  if (recompute.getNumOccurrences())
    options.set_recompute(recompute);
  if (!offload.empty())
    options.mutable_offload()->Assign(offload.begin(), offload.end());
  if (offloadDir.getNumOccurrences())
    options.set_offload_dir(offloadDir);
  if (!batchSizes.empty())
    options.mutable_batch_sizes()->Assign(batchSizes.begin(), batchSizes.end());
}

} // namespace

proto::Options readOptionFlags() {
  proto::Options options;
  if (!json.empty()) {
    auto status =
        google::protobuf::util::JsonStringToMessage(json.getValue(), &options);
    if (!status.ok())
      fail("cannot read --options: ", status.message());
  }
  if (!llvm::all_equal(stages))
    fail("give one of --zero1, --zero2 and --zero3");
  if (!stages.empty())
    options.set_zero(static_cast<int>(stages.front()));
  if (sequenceRanks.getNumOccurrences())
    options.set_sp(sequenceRanks);
  if (sequenceMode.getNumOccurrences())
    options.set_sp_mode(sequenceMode);
  if (tensorRanks.getNumOccurrences())
    options.set_tp(tensorRanks);
  if (expertRanks.getNumOccurrences())
    options.set_ep(expertRanks);
  if (dataRanks.getNumOccurrences())
    options.set_dp(dataRanks);
  if (shardSize.getNumOccurrences())
    options.set_shard_size(shardSize);
  if (pipelineRanks.getNumOccurrences())
    options.set_pp(pipelineRanks);
  if (schedule.getNumOccurrences())
    options.set_schedule(schedule);
  if (microBatches.getNumOccurrences())
    options.set_microbatches(microBatches);
  if (!cutAt.empty())
    options.mutable_cut_at()->Assign(cutAt.begin(), cutAt.end());
  if (bucketMb.getNumOccurrences())
    options.set_bucket_mb(bucketMb);
  fillMemory(options);
  if (target.getNumOccurrences())
    options.set_target(target);
  if (precision.getNumOccurrences())
    options.set_precision(precision);
  if (fp8Comm.getNumOccurrences())
    options.set_fp8_comm(fp8Comm);
  if (fp8Matmul.getNumOccurrences())
    options.set_fp8_matmul(fp8Matmul);
  if (compressGrads.getNumOccurrences())
    options.set_compress_grads(compressGrads);
  if (compressWeights.getNumOccurrences())
    options.set_compress_weights(compressWeights);
  if (averaging.getNumOccurrences())
    options.set_averaging(averaging);
  if (hostRanks.getNumOccurrences())
    options.set_host_ranks(hostRanks);
  if (hostCopy.getNumOccurrences())
    options.set_host_copy(hostCopy);
  return options;
}

void completeOptions(proto::Options &options) {
  if (!options.dp() && !dataRanks.getNumOccurrences())
    options.set_dp(std::max(options.ep(), options.zero() ? 2 : 1));
  if (std::optional<std::string> error = findOptionsError(options))
    fail(*error);
}

std::string getDumpDir() { return dumpDir; }

bool hasOptionFlags() {
  return !stages.empty() || !cutAt.empty() || !offload.empty() ||
         !batchSizes.empty() ||
         llvm::any_of(
             std::initializer_list<cl::Option *>{
                 &dataRanks,       &shardSize,    &pipelineRanks,
                 &schedule,        &microBatches, &sequenceRanks,
                 &sequenceMode,    &tensorRanks,  &expertRanks,
                 &bucketMb,        &memoryBudget, &precision,
                 &fp8Comm,         &fp8Matmul,    &compressGrads,
                 &compressWeights, &averaging,    &hostRanks,
                 &hostCopy,        &target,       &json,
                 &dumpDir,         &recompute,    &offloadDir},
             [](cl::Option *flag) { return flag->getNumOccurrences() > 0; });
}

} // namespace dsx
