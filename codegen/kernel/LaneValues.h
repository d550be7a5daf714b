// A fusion's values at one point of its loops, as vectors along the last loop.

#pragma once

#include "codegen/kernel/KernelFunction.h"
#include "codegen/kernel/LaneOps.h"
#include "codegen/kernel/LoopNest.h"

namespace dsx {

class LaneValues {
public:
  /// Adjacent lanes in memory start at a multiple of their size or of
  /// `alignment` bytes, whichever is less, and at least of their element's.
  LaneValues(KernelFunction &function, const LoopNest &nest, int64_t width,
             int64_t alignment)
      : width(width), lanes(function.builder, width),
        indices(nest.loops.size()), function(function),
        builder(function.builder), nest(nest), last(nest.loops.size() - 1),
        alignment(alignment) {}

  /// Spreads `point` over some loops, outermost first, which are given with the
  /// number of steps that each takes.
  void setIndices(mlir::Value point,
                  llvm::ArrayRef<std::pair<size_t, Size>> counts);

  /// Emits the value and what it needs, unless it is known here.
  mlir::Value compute(mlir::Value value);
  /// All loads come before any store, so a result may overwrite an operand.
  /// What it computes is not known afterwards.
  void storeAll(llvm::ArrayRef<mlir::OpResult> results);

  /// The round's sums before its sweep.
  Values startSums(const Round &round);
  /// One step of the sweep: adds to `sums` and writes the results inside. What
  /// it computes is not known afterwards.
  Values step(const Round &round, mlir::ValueRange sums);
  /// Makes the reduction known, given its sum over all lanes that share it.
  void finishSum(const Reduction &reduction, mlir::Value sum);

  /// Sets the lanes of all partial sums to zero.
  void clearPartials();
  /// Copies them from where they were added up to row `part` of the results.
  void storePartials(mlir::Value part);
  /// Where a row of a table or of partial sums starts.
  mlir::Value findRow(mlir::Value tensor, mlir::Value row);

  int64_t width;
  LaneOps lanes;
  /// The first lane's index in each loop.
  Values indices;
  /// Null while all lanes are in range.
  mlir::Value mask;
  /// For each result that is partial sums, the row that they are added up in.
  llvm::DenseMap<mlir::Value, mlir::Value> partialRows;

private:
  mlir::Value offsetOf(mlir::Value tensor);
  mlir::Value laneOffsetsOf(mlir::Value tensor);
  /// `start` takes the place of the tensor's pointer.
  mlir::Value addressOf(mlir::Value tensor, mlir::Value start);
  unsigned alignmentOf(mlir::Value tensor) const;
  mlir::Value activeLanes() { return mask ? mask : lanes.integer(1, 1); }
  mlir::Value load(mlir::Value tensor, mlir::Value start);
  void store(mlir::Value tensor, mlir::Value start, mlir::Value value);
  mlir::Value emitConstant(ConstantOp op);
  mlir::Value emit(mlir::Value value);

  KernelFunction &function;
  mlir::ImplicitLocOpBuilder &builder;
  const LoopNest &nest;
  size_t last;
  int64_t alignment;
  llvm::DenseMap<mlir::Value, mlir::Value> computed;
};

} // namespace dsx
