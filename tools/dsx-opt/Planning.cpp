// The planner works on a copy of the input in a context of its own.

#include "options/Effects.h"
#include "planner/Cluster.h"
#include "planner/Planner.h"
#include "runtime/program/Error.h"
#include "tools/dsx-opt/Flags.h"

#include "mlir/Parser/Parser.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/SourceMgr.h"

using namespace mlir;

namespace dsx {
namespace {

namespace cl = llvm::cl;

cl::OptionCategory category("dsx planning");
cl::opt<bool> searches("auto", cl::cat(category),
                       cl::desc("Choose the options that are not given"));
cl::opt<std::string> cluster("cluster", cl::cat(category),
                             cl::desc("The devices and links to judge costs "
                                      "by: 64xh100, or a cluster's file"));
cl::opt<int64_t> tokens("tokens", cl::cat(category),
                        cl::desc("The length of a row (default: 2048)"));
cl::opt<int64_t> globalBatch(
    "global-batch", cl::cat(category),
    cl::desc("The rows of a step, over all ranks (default: one for each)"));
cl::opt<int64_t>
    microBatch("micro-batch-rows", cl::cat(category),
               cl::desc("The rows of a micro-batch (default: the fastest)"));
cl::opt<bool> shows("show-cluster", cl::cat(category),
                    cl::desc("Check the cluster, and print its size"));

/// The presets lie beside the folder of this program.
Cluster findCluster(const std::string &spec) {
  if (spec.empty())
    fail("a plan needs a --cluster, such as 64xh100 or a file from `dsx "
         "calibrate`");
  std::string program = llvm::sys::fs::getMainExecutable("dsx-opt", &category);
  StringRef package =
      llvm::sys::path::parent_path(llvm::sys::path::parent_path(program));
  return readCluster(spec, package.str() + "/clusters");
}

Request readRequest(const proto::Options &given) {
  constexpr int64_t most = int64_t{1} << 30;
  for (cl::opt<int64_t> *flag : {&tokens, &globalBatch, &microBatch})
    if (flag->getNumOccurrences() && (*flag < 1 || *flag > most))
      fail("--", flag->ArgStr.str(), " must be from 1 to ", most, ", not ",
           flag->getValue());
  return {findCluster(cluster), given,     searches, tokens,
          globalBatch,          microBatch};
}

Plans planInput(const llvm::MemoryBuffer &input, DialectRegistry &registry,
                const Request &request) {
  MLIRContext context(registry);
  llvm::SourceMgr sources;
  sources.AddNewSourceBuffer(
      llvm::MemoryBuffer::getMemBuffer(input.getMemBufferRef()), SMLoc());
  OwningOpRef<ModuleOp> module;
  {
    SourceMgrDiagnosticHandler handler(sources, &context);
    module = parseSourceFile<ModuleOp>(sources, &context);
  }
  if (!module)
    fail(input.getBufferIdentifier().str(),
         " is not a model; write one with dsx.export");
  return plan(*module, request);
}

} // namespace

bool wantsPlanner(bool emitsPlan) {
  if (emitsPlan || searches)
    return true;
  for (cl::Option *flag : {&tokens, &globalBatch, &microBatch})
    if (flag->getNumOccurrences())
      fail("--", flag->ArgStr.str(),
           " has no effect without --auto or --emit=plan");
  return false;
}

void completeRates(proto::Options &options) {
  if (!cluster.empty())
    *options.mutable_rates() = findCluster(cluster).getRates();
  if (options.has_rates() || !isOnGpu(options))
    return;
  const std::string &target = options.target();
  Cluster preset = findCluster(target == "cuda:sm_90"    ? "h100"
                               : target == "cuda:sm_100" ? "b200"
                                                         : "a100");
  // The chips without a preset have no NVLink.
  if (preset.target != target)
    preset.hostLink = preset.network;
  if (options.host_ranks())
    preset.hostRanks = options.host_ranks();
  *options.mutable_rates() = preset.getRates();
}

std::optional<std::string> showCluster() {
  if (!shows)
    return std::nullopt;
  std::string text;
  llvm::raw_string_ostream out(text);
  printCluster(findCluster(cluster), out);
  return text;
}

std::string writePlans(const llvm::MemoryBuffer &input,
                       DialectRegistry &registry, const proto::Options &given,
                       const std::string &dumpDir) {
  Request request = readRequest(given);
  request.lossOnly = !given.has_cotangents();
  request.dumpDir = dumpDir;
  std::string text;
  llvm::raw_string_ostream out(text);
  printPlans(planInput(input, registry, request), out);
  return text;
}

proto::Options chooseOptions(const llvm::MemoryBuffer &input,
                             DialectRegistry &registry,
                             const proto::Options &given) {
  Plans plans = planInput(input, registry, readRequest(given));
  if (plans.predictions.empty())
    fail(describeShortage(plans));
  return plans.predictions.front().options;
}

} // namespace dsx
