// Takes the average over data ranks out of the backward.

#include "dialect/Builder.h"
#include "passes/Passes.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_REPLACEAVERAGING
#include "passes/Passes.h.inc"

namespace {

/// The last of the axes that `joint` names, if its ranks share a batch.
StringAttr keepSharers(StringAttr joint) {
  StringRef last = joint.getValue().substr(joint.getValue().rfind('.') + 1);
  return sharesBatch(last) || last == pipelineAxis
             ? StringAttr::get(joint.getContext(), last)
             : nullptr;
}

TensorType keepSharers(TensorType type) {
  TensorType kept = type.withLayout({});
  for (AxisLayout layout : type.getLayout())
    if (StringAttr axis = keepSharers(layout.axis))
      kept = kept.withAxis({axis, layout.kind});
  return kept;
}

/// Rewrites the reductions that lead to `sum`, and returns their new result.
Value dropDataAxes(Value sum) {
  sum.setType(keepSharers(typeOf(sum)));
  auto wait = sum.getDefiningOp<WaitOp>();
  if (!wait) {
    if (auto defer = sum.getDefiningOp<DeferOp>())
      dropDataAxes(defer.getInput());
    return sum;
  }
  auto reduce = wait.getToken().getDefiningOp<AllReduceOp>();
  if (!reduce)
    return sum;
  Value term = dropDataAxes(reduce.getInput());
  if (StringAttr axis = keepSharers(reduce.getAxisAttr())) {
    reduce.setAxisAttr(axis);
    reduce.getToken().setType(TokenType::get(sum.getContext(), typeOf(sum)));
    return sum;
  }
  sum.replaceAllUsesWith(term);
  wait.erase();
  reduce.erase();
  return term;
}

void replace(AccumulateOp accumulate, bool hook) {
  accumulate.setScale(APFloat(1.0));
  Value sum = dropDataAxes(accumulate.getValue());
  if (hook) {
    Builder builder(accumulate);
    Value token = CallBackOp::create(
        builder, TokenType::get(sum.getContext(), typeOf(sum)),
        accumulate.getTarget(), sum);
    accumulate.getValueMutable().set(
        WaitOp::create(builder, typeOf(sum), token));
  } else if (auto defer = sum.getDefiningOp<DeferOp>()) {
    // With nothing to hold back, gradients add up where they stay.
    sum.replaceAllUsesWith(defer.getInput());
    defer.erase();
  }
}

struct ReplaceAveragingPass : impl::ReplaceAveragingBase<ReplaceAveragingPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    for (BucketOp bucket : module.getOps<BucketOp>()) {
      if (bucket.getSplitAxis() || bucket.hasPieces(expertAxis)) {
        bucket.emitOpError(
            "is split over data ranks, so none has gradients of its own");
        return signalPassFailure();
      }
    }
    module->setAttr(localGradientsAttrName, UnitAttr::get(&getContext()));
    for (FuncOp function : module.getOps<FuncOp>())
      for (AccumulateOp accumulate :
           llvm::to_vector(function.getOps<AccumulateOp>()))
        replace(accumulate, hook);
  }
};

} // namespace
} // namespace dsx
