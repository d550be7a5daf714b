// Chooses what to recompute, chunk, offload, prefetch and keep whole.

#pragma once

#include "dialect/Ops.h"
#include "passes/Pipeline.h"

namespace dsx {

/// The settings of the passes that trade time for memory.
struct MemoryPlan {
  /// Matmuls of this many rows still run at full speed.
  static constexpr int64_t fastRows = 512;

  /// Of dsx-split-phases.
  int64_t level = 0;
  /// Of dsx-chunk; 0 for no chunks.
  int64_t chunkRows = 0;
  bool offloadOptimizer = false;
  bool offloadParameters = false;
  bool offloadActivations = false;
  /// The values of the symbols that those passes judge by.
  std::vector<int64_t> sizes;
};

/// Runs the passes under a plan: up to fusion, or just those of its own phase.
using TryPlan = llvm::function_ref<mlir::LogicalResult(
    mlir::ModuleOp, const MemoryPlan &, bool toEnd)>;

/// The fastest plan that it finds within the budget, for a module whose phases
/// are not yet split. Also says which of its buckets are `resident`,
/// `accumulated`, `narrowed` and `late`, unless they are `fixed`. A budget that
/// no plan meets is an error.
mlir::FailureOr<MemoryPlan> planMemory(mlir::ModuleOp module,
                                       const proto::Options &options,
                                       const Measure &measure, TryPlan tryPlan);

} // namespace dsx
