// Writes options into a module, and reads them back.

#include "passes/RecordedOptions.h"

#include "dialect/Limits.h"
#include "dialect/Ops.h"
#include "options/Limits.h"

#include "mlir/IR/Builders.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace dsx {
namespace {

/// The options that shape the IR, by the names that a dump records them under.
constexpr std::pair<llvm::StringLiteral, int64_t PipelineOptions::*>
    recordedOptions[] = {
        {"zero", &PipelineOptions::zero},
        {"dp", &PipelineOptions::dataRanks},
        {"shards", &PipelineOptions::shards},
        {"pp", &PipelineOptions::pipelineRanks},
        {"sp", &PipelineOptions::sequenceRanks},
        {"tp", &PipelineOptions::tensorRanks},
        {"ep", &PipelineOptions::expertRanks},
        {"ring", &PipelineOptions::ring},
        {"background_transport", &PipelineOptions::backgroundTransport},
        {"microbatches", &PipelineOptions::microBatches},
        {"bucket_bytes", &PipelineOptions::bucketBytes},
        {"memory_budget", &PipelineOptions::memoryBudget},
        {"can_offload", &PipelineOptions::canOffload},
        {"offload_optimizer", &PipelineOptions::offloadOptimizer},
        {"offload_parameters", &PipelineOptions::offloadParameters},
        {"offload_activations", &PipelineOptions::offloadActivations},
        {"fp8_comm", &PipelineOptions::fp8Comm},
        {"fp8_matmul", &PipelineOptions::fp8Matmul},
        {"host_copy", &PipelineOptions::hostCopy},
        {"comm_hook", &PipelineOptions::commHook},
        {"local_gradients", &PipelineOptions::localGradients},
        {"host_ranks", &PipelineOptions::hostRanks},
        {"link_bytes", &PipelineOptions::linkBytes}};
constexpr std::pair<llvm::StringLiteral, std::string PipelineOptions::*>
    recordedNames[] = {{"precision", &PipelineOptions::precision},
                       {"schedule", &PipelineOptions::schedule},
                       {"recompute", &PipelineOptions::recompute},
                       {"compress_grads", &PipelineOptions::compressGrads},
                       {"compress_weights", &PipelineOptions::compressWeights}};

} // namespace

DictionaryAttr recordOptions(const PipelineOptions &options,
                             MLIRContext *context) {
  mlir::Builder builder(context);
  NamedAttrList values;
  for (auto [name, field] : recordedOptions)
    if (options.*field != PipelineOptions().*field)
      values.set(name, builder.getI64IntegerAttr(options.*field));
  for (auto [name, field] : recordedNames)
    if (options.*field != PipelineOptions().*field)
      values.set(name, builder.getStringAttr(options.*field));
  if (!options.cutAt.empty())
    values.set("cut_at", builder.getStringAttr(llvm::join(options.cutAt, ",")));
  if (!options.batchSizes.empty() && options.plansMemory())
    values.set("batch_sizes", builder.getDenseI64ArrayAttr(options.batchSizes));
  return values.getDictionary(context);
}

LogicalResult resumeOptions(ModuleOp module, PipelineOptions &options) {
  auto earlier = module->getAttrOfType<DictionaryAttr>(optionsAttrName);
  DictionaryAttr given = recordOptions(options, module.getContext());
  if (!earlier || earlier == given)
    return success();
  if (!given.empty()) {
    auto done = module->getAttrOfType<StringAttr>(phaseAttrName);
    SmallVector<StringRef> settled;
    bool staged = done && done == "stages";
    bool split = staged || (done && done == "partition");
    if (staged)
      settled.append({"pp", "schedule", "cut_at"});
    if (split)
      settled.append({"sp", "tp", "ep", "ring"});
    if (split || (done && done == "precision"))
      settled.push_back("precision");
    if (module.getOps<BucketOp>().empty() &&
        llvm::all_of(settled, [&](StringRef name) {
          return earlier.get(name) == given.get(name);
        }))
      return success();
    return emitError(module.getLoc())
           << "this dump was made with " << earlier << ", not " << given
           << "; pass no options, or start from an earlier dump";
  }
  for (auto [name, field] : recordedOptions)
    if (auto value = earlier.getAs<IntegerAttr>(name))
      options.*field =
          static_cast<int64_t>(value.getValue().getLimitedValue(INT64_MAX));
  for (auto [name, field] : recordedNames)
    if (auto value = earlier.getAs<StringAttr>(name))
      options.*field = value.str();
  if (auto cutAt = earlier.getAs<StringAttr>("cut_at"))
    for (StringRef name : llvm::split(cutAt.getValue(), ','))
      options.cutAt.push_back(name.str());
  if (auto sizes = earlier.getAs<DenseI64ArrayAttr>("batch_sizes"))
    options.batchSizes = sizes.asArrayRef();
  if (options.pipelineRanks > kMostPipelineRanks ||
      options.microBatches > kMostMicroBatches || options.zero > 3 ||
      options.shards < 1 || options.dataRanks < 1 ||
      options.dataRanks > limits::ranks ||
      options.dataRanks % options.shards != 0 ||
      llvm::any_of(
          ArrayRef({options.sequenceRanks, options.tensorRanks,
                    options.expertRanks}),
          [](int64_t ranks) { return ranks < 1 || ranks > kMostSplitRanks; }))
    return emitError(module.getLoc(), "these are not valid options: ")
           << earlier;
  return success();
}

} // namespace dsx
