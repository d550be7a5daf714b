// Fits the backward to the cotangents that arrive.

#include "passes/Passes.h"
#include "passes/analysis/GradientFlow.h"
#include "passes/analysis/Liveness.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_SPECIALIZEBACKWARD
#include "passes/Passes.h.inc"

namespace {

/// The indices of the `Op`s in `function`, which may be null.
template <typename Op>
DenseSet<uint64_t> listMessages(FuncOp function) {
  DenseSet<uint64_t> indices;
  if (function)
    for (Op op : function.getOps<Op>())
      indices.insert(op.getIndex());
  return indices;
}

/// What was sent only for ops that are gone is no longer sent.
void dropIdleMessages(ArrayRef<FuncOp> backwards) {
  FuncOp previous;
  for (FuncOp backward : backwards) {
    DenseSet<uint64_t> wanted = listMessages<ReceiveOp>(previous);
    for (SendOp send : llvm::to_vector(backward.getOps<SendOp>()))
      if (!wanted.contains(send.getIndex()))
        send.erase();
    eraseDeadOps(backward);
    for (ReceiveOp receive : llvm::to_vector(backward.getOps<ReceiveOp>()))
      if (receive->use_empty())
        receive.erase();
    previous = backward;
  }
}

struct SpecializeBackwardPass
    : impl::SpecializeBackwardBase<SpecializeBackwardPass> {
  using Base::Base;

  void runOnOperation() override {
    auto backwards = llvm::filter_to_vector(
        getOperation().getOps<FuncOp>(),
        [](FuncOp function) { return function.getKind() == "backward"; });
    // The last stage first: a gradient that it lacks does not reach the others.
    FuncOp next;
    for (FuncOp backward : llvm::reverse(backwards))
      specialize(backward, listMessages<SendOp>(std::exchange(next, backward)));
    dropIdleMessages(backwards);
  }

  void specialize(FuncOp backward, const DenseSet<uint64_t> &arriving) {
    DenseSet<Value> absent;
    for (CotangentOp cotangent : backward.getOps<CotangentOp>())
      if (!all &&
          !llvm::is_contained(outputs, cotangent.getIndexAttr().getInt()))
        absent.insert(cotangent);
    for (ReceiveOp receive : backward.getOps<ReceiveOp>())
      if (!arriving.contains(receive.getIndex()))
        absent.insert(receive);
    dropAbsentGradients(backward, std::move(absent));
    for (ReachedOp reached : llvm::to_vector(backward.getOps<ReachedOp>())) {
      reached.replaceAllUsesWith(reached.getValue());
      reached.erase();
    }
  }
};

} // namespace
} // namespace dsx
