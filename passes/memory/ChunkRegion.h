// Finds the ops that can run on one chunk of their values after another.

#pragma once

#include "passes/sharding/Rules.h"

#include "llvm/ADT/MapVector.h"

namespace dsx {

struct ChunkRegion {
  /// In the function's order. Each split stands for the chunks, and has one
  /// segment.
  llvm::MapVector<mlir::Operation *, OpSharding> shardings;
  /// The other ops among them that need their results, in order.
  llvm::SmallVector<mlir::Operation *> followers;
};

/// The sharding that runs `op` on chunks with `port` lying as `split`, if there
/// is one.
std::optional<OpSharding> findChunkedOpSharding(mlir::Operation *op,
                                                size_t port, SplitAttr split);

/// Says whether the value at a port of an op in the region is too large to
/// exist whole.
using IsLarge = llvm::function_ref<bool(mlir::Operation *, mlir::Value)>;

/// The region in which `seed` lies as `split`, with the makers and users of all
/// large values. Nothing if those that must exist whole even so have more than
/// `spare` elements, or if an op needs the whole of what the chunks give.
std::optional<ChunkRegion> findChunkRegion(mlir::Value seed, SplitAttr split,
                                           IsLarge isLarge, int64_t spare,
                                           llvm::ArrayRef<int64_t> hints);

} // namespace dsx
