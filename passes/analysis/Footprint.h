// About how much memory each rank of a module needs, once its phases are split.

#pragma once

#include "dialect/Ops.h"

namespace dsx {

/// For each rank of the pipeline: its state, and its largest temporaries.
llvm::SmallVector<int64_t> estimateOtherBytes(PipelineOp pipeline,
                                              llvm::ArrayRef<int64_t> hints);

/// What each stage saves of one micro-batch.
llvm::SmallVector<int64_t> estimateSavedBytes(PipelineOp pipeline,
                                              llvm::ArrayRef<int64_t> hints);

/// The ranks of a pipeline that hold a bucket, or just rank 0 without one.
llvm::SmallVector<int64_t> listBearers(BucketOp bucket);

/// What it adds to the state to be `resident`, and to be `accumulated`.
int64_t countResidentBytes(BucketOp bucket);
int64_t countAccumulatedBytes(BucketOp bucket, mlir::SymbolTable &symbols);

} // namespace dsx
