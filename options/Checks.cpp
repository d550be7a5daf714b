// Checks options, alone and in combination.

#include "options/Checks.h"

#include "options/Fields.h"
#include "runtime/program/Error.h"
#include "runtime/program/Target.h"
#include "runtime/program/Units.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>
#include <vector>

namespace dsx {

static std::optional<std::string>
findChoiceError(const proto::Options &options) {
  std::vector<const Field *> given;
  proto::Options::GetReflection()->ListFields(options, &given);
  for (const Field *field : given) {
    const auto &choices = getAbout(field).choices();
    for (const std::string &item : listValues(options, field))
      if (!choices.empty() && std::ranges::count(choices, item) == 0)
        return concat(field->name(), "=\"", item, "\" is unknown; use ",
                      listChoices(field));
  }
  return std::nullopt;
}

static std::optional<std::string>
findTargetError(const proto::Options &options) {
  if (parseTarget(options))
    return std::nullopt;
  std::string error =
      concat("target=\"", options.target(), "\" is unknown; use cpu");
  for (const char *chip : kChips)
    error += concat(", cuda:", chip);
  return error;
}

static std::optional<std::string> findMeshError(const proto::Options &options) {
  int dp = options.dp();
  if (dp < 1)
    return concat("dp=", dp, " is not a number of data ranks; use 1 or more");
  if (!options.has_shard_size())
    return std::nullopt;
  int group = options.shard_size();
  if (options.zero() == 0)
    return concat("shard_size=", group, " has no effect with zero=0, which ",
                  "shards nothing; use zero=1, 2 or 3, or drop shard_size");
  if (group < 1 || dp % group != 0)
    return concat("shard_size=", group, " does not divide the ", dp,
                  " data rank", dp == 1 ? "" : "s", "; use a divisor of ", dp,
                  ", or launch a multiple of shard_size ranks");
  return std::nullopt;
}

static std::optional<std::string>
findSplitError(const proto::Options &options) {
  int sp = options.sp(), tp = options.tp(), ep = options.ep();
  for (auto [ranks, name] : {std::pair{sp, "sp"}, {tp, "tp"}, {ep, "ep"}})
    if (ranks < 1 || ranks > kMostSplitRanks)
      return concat(name, "=", ranks, " is not a number of ranks; use 1 to ",
                    kMostSplitRanks);
  if (options.sp_mode() == "ring" && sp == 1)
    return "sp_mode has no effect without sequence parallelism; use sp=2 or "
           "more, or drop sp_mode";
  if (options.dp() % ep != 0)
    return concat("ep=", ep, " does not divide the ", options.dp(),
                  " data rank", options.dp() == 1 ? "" : "s",
                  "; launch a multiple of ep x pp x sp x tp ranks");
  if (options.has_shard_size() && options.shard_size() % ep != 0)
    return concat("ep=", ep,
                  " does not divide shard_size=", options.shard_size(),
                  "; use a multiple of ep, or drop shard_size");
  return std::nullopt;
}

static std::optional<std::string>
findPipelineError(const proto::Options &options) {
  int pp = options.pp();
  if (pp < 1 || pp > kMostPipelineRanks)
    return concat("pp=", pp, " is not a number of pipeline ranks; use 1 to ",
                  kMostPipelineRanks);
  int count = options.microbatches();
  if (options.has_microbatches() && (count < 1 || count > kMostMicroBatches))
    return concat("a pipelined step has 1 to ", kMostMicroBatches,
                  " micro-batches, not ", count);
  for (auto [given, name] :
       {std::pair{options.schedule() != "1f1b", "schedule"},
        {options.has_microbatches() && !options.has_memory_budget(),
         "microbatches"},
        {!options.cut_at().empty(), "cut_at"}})
    if (given && pp == 1)
      return concat(name, " has no effect without a pipeline; use pp=2 or ",
                    "more, or drop ", name);
  return std::nullopt;
}

static std::optional<std::string>
findBudgetError(const proto::Options &options) {
  for (const auto *sizes : {&options.size_hints(), &options.batch_sizes()})
    for (int64_t hint : *sizes)
      if (hint < 0)
        return concat("the size hint ", hint,
                      " is negative; give the sizes of ", "a typical batch");
  if (!options.has_memory_budget())
    return std::nullopt;
  const std::string &budget = options.memory_budget();
  if (parseByteSize(budget).value_or(0) == 0)
    return concat("memory_budget=\"", budget, "\" is not a positive size; ",
                  "write one such as \"40GiB\", or a number of bytes");
  return std::nullopt;
}

static std::optional<std::string>
findMemoryError(const proto::Options &options) {
  if (!options.memory_plan().empty() && options.memory_plan_size() != 3)
    return "memory_plan is not that of a program";
  if (!options.has_offload_dir())
    return std::nullopt;
  if (options.offload_dir().empty())
    return "offload_dir is empty; name a folder on a disk";
  if (options.offload().empty() && !options.has_memory_budget())
    return "offload_dir has no effect unless something is offloaded; give "
           "offload, or a memory_budget for dsx to choose by";
  if (options.target().starts_with("cuda"))
    return "a model on a GPU offloads to the host's memory, and not to a disk; "
           "drop offload_dir";
  return std::nullopt;
}

static std::optional<std::string>
findCompressionError(const proto::Options &options) {
  if (options.has_compress_weights() && options.zero() == 0)
    return "compress_weights has no effect with zero=0, which never sends "
           "weights; use zero=1, 2 or 3, or drop compress_weights";
  if (options.host_copy() && options.zero() < 3)
    return "host_copy has no effect unless the backward gathers weights; use "
           "zero=3, or drop host_copy";
  if (options.host_copy() && options.pp() > 1)
    return "host_copy would keep weights for each micro-batch of a pipeline; "
           "use memory_budget to keep them once, or drop host_copy";
  if (options.host_ranks() < 0 || options.link_bytes() < 0)
    return "host_ranks and link_bytes cannot be negative";
  if (options.fp8_matmul() &&
      (options.target() == "cuda:sm_80" || options.target() == "cuda:sm_86"))
    return concat("fp8_matmul needs a GPU with fp8 matmuls, sm_89 or later, "
                  "and this is ",
                  options.target(), "; drop fp8_matmul");
  return std::nullopt;
}

static std::optional<std::string>
findAveragingError(const proto::Options &options) {
  const std::string &mode = options.averaging();
  if (mode == "shift_one" && options.dp() > 1 && options.dp() % 2 != 0)
    return concat(
        "averaging=\"shift_one\" pairs the data ranks, and there are ",
        options.dp(), "; launch an even number, or use \"decentralized\"");
  std::vector<std::string> rivals;
  if (mode != "gradients")
    rivals.push_back(concat("averaging=\"", mode, "\""));
  if (options.comm_hook())
    rivals.emplace_back("comm_hook");
  if (options.local_gradients())
    rivals.emplace_back("a compressing optimizer");
  if (rivals.empty())
    return std::nullopt;
  const std::string &name = rivals.front();
  if (rivals.size() > 1)
    return concat(name, " and ", rivals[1],
                  " each replace the average of gradients; use one of them");
  if (options.zero() > 0)
    return concat(
        name,
        " needs whole weights and gradients on each data rank, which zero=",
        options.zero(), " splits; use zero=0");
  if (options.ep() > 1)
    return concat(name, " needs each data rank's own gradients, and with ep an "
                        "expert's come from several; drop ep");
  if (!options.local_gradients() &&
      (options.fp8_comm() || options.has_compress_grads() ||
       options.has_reduce_dtype()))
    return concat(name, " replaces the average of gradients that ",
                  options.fp8_comm()           ? "fp8_comm"
                  : options.has_reduce_dtype() ? "reduce_dtype"
                                               : "compress_grads",
                  " would compress; use one of them");
  if (options.comm_hook() && options.dp() == 1 && options.pp() > 1)
    return "comm_hook has no effect in a pipeline with one data rank, which "
           "averages nothing; launch more ranks, or drop comm_hook";
  return std::nullopt;
}

static std::optional<std::string>
findReproducibilityError(const proto::Options &options) {
  constexpr const char *kSplits = "splits sums over ranks",
                       *kCompresses = "rounds what each rank sends",
                       *kReplaces = "replaces the sum of the gradients";
  using Rival = std::tuple<bool, const char *, const char *>;
  for (auto [given, name, reason] :
       {Rival{options.tp() > 1, "tp", kSplits},
        {options.sp() > 1, "sp", kSplits},
        {options.ep() > 1, "ep",
         "multiplies the tokens of several ranks at once"},
        {options.fp8_comm(), "fp8_comm", kCompresses},
        {options.has_compress_grads(), "compress_grads", kCompresses},
        {options.has_compress_weights(), "compress_weights", kCompresses},
        {options.has_reduce_dtype(), "reduce_dtype", kCompresses},
        {options.fp8_matmul(), "fp8_matmul",
         "scales by what a rank has at hand"},
        {options.averaging() != "gradients", "averaging", kReplaces},
        {options.comm_hook(), "comm_hook", kReplaces},
        {options.local_gradients(), "a compressing optimizer", kReplaces}})
    if (given && options.reproducible())
      return concat(name, " ", reason, ", so its bits depend on the layout; ",
                    "drop it, or reproducible=True");
  return std::nullopt;
}

std::optional<std::string> findOptionsError(const proto::Options &options) {
  if (options.zero() < 0 || options.zero() > 3)
    return concat("zero=", options.zero(),
                  " is not a ZeRO stage; use 0, 1, 2 or 3");
  for (auto find :
       {findChoiceError, findReproducibilityError, findPipelineError,
        findMeshError, findSplitError, findBudgetError, findTargetError,
        findMemoryError, findCompressionError, findAveragingError})
    if (auto error = find(options))
      return error;
  if (options.has_reduce_dtype() &&
      (options.fp8_comm() || options.has_compress_grads()))
    return concat("reduce_dtype and ",
                  options.fp8_comm() ? "fp8_comm" : "compress_grads",
                  " both say how gradients travel; use one of them");
  if (options.has_bucket_mb() &&
      !(std::isfinite(options.bucket_mb()) && options.bucket_mb() > 0))
    return concat("bucket_mb=", options.bucket_mb(), " is not a bucket size; ",
                  "use a positive number of megabytes, or leave it unset");
  if (options.document_length() < 0)
    return concat(
        "document_length=", options.document_length(),
        " is not a number of tokens; use 0 if each row is one document");
  for (int index : options.cotangents().indices())
    if (index < 0)
      return concat("the cotangent index ", index,
                    " names no output; outputs are numbered from 0");
  return std::nullopt;
}

} // namespace dsx
