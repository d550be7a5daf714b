// About how much memory each rank of a module needs, once its phases are split.

#pragma once

#include "dialect/Ops.h"

namespace dsx {

struct Footprint {
  int64_t total() const { return state + saved + temporaries; }

  /// Weights, gradients and Adam's two moments, and what buckets keep whole.
  int64_t state = 0;
  /// Of one micro-batch, in all the rank's stages.
  int64_t saved = 0;
  int64_t temporaries = 0;
};

/// One for each rank of the module's pipeline, or one for all.
llvm::SmallVector<Footprint> estimateFootprints(mlir::ModuleOp module,
                                                llvm::ArrayRef<int64_t> hints);

/// What each stage saves of one micro-batch.
llvm::SmallVector<int64_t> estimateSavedBytes(PipelineOp pipeline,
                                              llvm::ArrayRef<int64_t> hints);

/// The indices of the footprints that a bucket counts in.
llvm::SmallVector<int64_t> listBearers(BucketOp bucket);

/// What it adds to the state to be `resident`, and to be `collected`.
int64_t countResidentBytes(BucketOp bucket);
int64_t countCollectedBytes(BucketOp bucket, mlir::SymbolTable &symbols);

} // namespace dsx
