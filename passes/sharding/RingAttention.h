// Attention over keys that go around the ranks.

#pragma once

#include "dialect/Ops.h"

namespace dsx {

/// The results of attention that is `spread` in a `ring`, built before it.
llvm::SmallVector<mlir::Value> buildRing(AttentionOp op);
llvm::SmallVector<mlir::Value> buildRing(AttentionGradOp op);

} // namespace dsx
