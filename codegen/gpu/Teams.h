// The threads of a block, in teams that each share one reduction.

#pragma once

#include "codegen/kernel/KernelFunction.h"
#include "codegen/kernel/LaneOps.h"
#include "codegen/kernel/LoopNest.h"

namespace dsx {

inline constexpr int64_t warpSize = 32;
inline constexpr int64_t blockSize = 256;
/// The most lanes that a thread has.
inline constexpr int64_t widestVector = 8;
inline constexpr unsigned sharedAddressSpace = 3;

enum class TeamShape : uint8_t {
  /// Each thread is alone: the kernel has no reduction.
  Thread,
  /// A warp, or the whole block, runs along a row.
  Warp,
  Block,
  /// The threads that have one place in their warps run down some columns.
  Column,
};

int64_t countMembers(TeamShape shape);

class Teams {
public:
  /// Each team gets `floats` of shared memory to itself, a multiple of 4.
  Teams(KernelFunction &function, TeamShape shape, int64_t floats);

  /// The address of one of the team's own floats.
  mlir::Value findOwn(int64_t index);

  /// The block's place in the grid, the team's in the block, and the thread's
  /// in its team.
  mlir::Value block, team, member;

  /// Combines a vector of sums over the team, and along a row over its lanes
  /// too. Each member gets the result. All threads of the block must take part.
  mlir::Value combine(const Reduction &reduction, mlir::Value sums);

private:
  mlir::Value shuffle(mlir::Value scalar, int64_t distance);
  /// The words of 8 bytes that `combine` needs, which come first.
  int64_t countCombiningWords() const;
  mlir::Value getShared();
  mlir::Value combineWarps(const Reduction &reduction, mlir::Value sums);

  KernelFunction &function;
  mlir::ImplicitLocOpBuilder &builder;
  TeamShape shape;
  int64_t floats;
  mlir::Value thread;
};

} // namespace dsx
