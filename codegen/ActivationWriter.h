// Writes the collectives that move pieces of a step's tensors.

#pragma once

#include "codegen/Emitter.h"

namespace dsx {

class ActivationWriter {
public:
  explicit ActivationWriter(Emitter &emitter) : emitter(emitter) {}

  /// Returns whether `op` starts or awaits such a collective, and so is
  /// written.
  bool write(mlir::Operation *op);

private:
  void startGatheringRows(AllGatherOp op);
  void startScatteringRows(ReduceScatterOp op);
  void startResharding(mlir::Operation *op, SplitAttr from, SplitAttr to);
  void finishResharding(WaitOp wait, SplitAttr from);

  Emitter &emitter;
};

} // namespace dsx
