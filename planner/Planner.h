// Finds the fastest configurations of a model on a cluster, or judges a given
// one.

#pragma once

#include "planner/Forecast.h"
#include "planner/ParallelConfig.h"

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/raw_ostream.h"

#include <memory>

namespace dsx {

/// Each number is 0 if it is not given.
struct Request {
  Cluster cluster;
  /// Unchecked. Its `size_hints` stand for what `tokens` does not say, and its
  /// `microbatches` fixes their count.
  proto::Options options;
  /// Whether the options that are not set are to be chosen, or to be defaults.
  bool searches = false;
  int64_t tokens = 0;
  int64_t globalBatch = 0;
  int64_t rows = 0;
  /// A model with a loss keeps just that output, as in dsx.forward_backward.
  bool lossOnly = false;
  /// Where to write the first configuration's IR after each phase, if anywhere.
  std::string dumpDir = {};
};

/// The share by which a step's time is typically off; see docs/predictions.md.
inline constexpr double kForecastError = 0.05;

/// A configuration that has been compiled whole, and what its program will do.
struct Prediction {
  ParallelConfig config;
  proto::Options options;
  /// As in makeOptions.
  bool pinned = false;
  /// Whether it is within kForecastError of the fastest.
  bool isClose = true;
  std::unique_ptr<proto::Program> program;
  std::vector<int64_t> symbols;
  Forecast forecast;
};

struct Plans {
  Job job;
  int64_t parameters = 0;
  /// Of a row, or 0 for a model whose rows have no length.
  int64_t tokens = 0;
  /// Of a step on one device, with nothing recomputed.
  double flops = 0;
  /// Those that are close come first, the simplest of them foremost. The others
  /// follow by their speed. All fit the budget, unless the configuration was
  /// given.
  std::vector<Prediction> predictions;
  /// What would fit, if nothing does.
  std::vector<std::string> advice;
};

/// Throws dsx::Error.
Plans plan(mlir::ModuleOp module, const Request &request);

/// Why there is no configuration, and what would fit.
std::string describeShortage(const Plans &plans);

// Plans as JSON, which `dsx plan` and `dsx.explain` present.

/// docs/planning.md lists the keys. Those under "details" describe the first
/// configuration for the page, and may change with any version.
void printPlans(const Plans &plans, llvm::raw_ostream &out);

/// Its name, target and counts of ranks.
void printCluster(const Cluster &cluster, llvm::raw_ostream &out);

} // namespace dsx
