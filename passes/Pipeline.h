// The order of the passes, in named phases.

#pragma once

#include "runtime/program/MemoryUsage.h"
#include "runtime/program/Options.pb.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/LogicalResult.h"

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace mlir {
class ModuleOp;
class OpPassManager;
} // namespace mlir

namespace dsx {

/// Tells what each rank of a fused module's pipeline would hold, at these
/// values of the symbols, in a step of one micro-batch or one that
/// `accumulates`.
using Measure = std::function<llvm::FailureOr<std::vector<MemoryUsage>>(
    mlir::ModuleOp, llvm::ArrayRef<int64_t> sizes, bool accumulates)>;

struct PipelineOptions {
  /// They have been checked.
  proto::Options given;
  Measure measure = nullptr;
  /// "overlap" leaves partitioned IR, and "fuse" what code is generated from.
  std::string lastPhase = "overlap";
  /// Where to write the IR after each phase, if anywhere.
  std::string dumpDir = {};
};

/// The values of the symbols that memory is planned for.
std::vector<int64_t> getBatchSizes(const proto::Options &options);

/// Adds the pipeline. It skips the phases that its input has been through, and
/// given only default options it goes on with those that the input records.
void buildPipeline(mlir::OpPassManager &manager,
                   const PipelineOptions &options);

/// Makes each pass available as a flag.
void registerPasses();

} // namespace dsx
