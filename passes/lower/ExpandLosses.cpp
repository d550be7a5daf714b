// Writes cross-entropy and its gradient as elementwise ops and reductions.

#include "passes/lower/ExpandLosses.h"

#include "passes/Passes.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_EXPANDLOSSES
#include "passes/Passes.h.inc"

namespace {

/// What both directions need. Vectors become columns, `[n, 1]`.
struct Rows {
  template <typename Op>
  Rows(Builder &builder, Op op)
      : builder(builder),
        wide(elementOf(op.getLogits()).isF64() ? Type(builder.getF64Type())
                                               : builder.getF32Type()),
        targets(column(op.getTargets())),
        counted(builder.map<NeOp>(
            targets, builder.integer(op.getIgnoreAttr().getInt()))) {}

  Value column(Value vector) const {
    return builder.reshape(vector, {shapeOf(vector)[0], 1});
  }

  Value onlyCounted(Value value) const {
    return builder.map<SelectOp>(counted, value, builder.scalar(0, value));
  }

  Builder &builder;
  Type wide;
  Value targets, counted;
};

void expand(CrossEntropyOp op) {
  Builder builder(op);
  Rows rows(builder, op);
  Value logits = op.getLogits();
  // libtorch's gather raises for a target that is out of range.
  Value indices =
      builder.map<SelectOp>(rows.counted, rows.targets, builder.integer(0));
  MLIRContext *context = builder.getContext();
  ArrayAttr arguments = builder.getArrayAttr(
      {OperandAttr::get(context, 0), builder.getI64IntegerAttr(1),
       OperandAttr::get(context, 1), builder.getBoolAttr(false)});
  // From before a cast, whose result then need not be stored.
  auto cast = logits.getDefiningOp<CastOp>();
  Value stored = cast ? cast.getInput() : logits;
  TensorType type = deriveType(elementOf(stored), shapeOf(rows.targets),
                               {logits, rows.targets});
  Value picked =
      AtenOp::create(builder, type, {stored, indices}, "aten::gather",
                     arguments, nullptr, nullptr, nullptr)
          .getResult(0);
  picked = builder.cast(picked, elementOf(logits));

  Value scores = builder.cast(logits, rows.wide);
  Value largest = builder.reduce("max", scores, {1});
  Value sum = builder.reduce(
      "sum", builder.map<ExpOp>(builder.map<SubOp>(scores, largest)), {1});
  Value logSum = builder.map<LogOp>(sum);
  Value lse = builder.map<AddOp>(largest, logSum);
  // In this order, so that a small loss beside large logits keeps its digits.
  Value margin = builder.map<SubOp>(largest, builder.cast(picked, rows.wide));
  Value loss = rows.onlyCounted(builder.map<AddOp>(margin, logSum));
  // Both casts come before any reshape, so that they join one fusion.
  SmallVector<Value> results{builder.cast(loss, elementOf(op.getLoss())),
                             builder.cast(lse, elementOf(op.getLse()))};
  for (Value &result : results)
    result = builder.reshape(result, shapeOf(op.getLoss()));
  op->replaceAllUsesWith(results);
  op.erase();
}

void expand(CrossEntropyGradOp op) {
  Builder builder(op);
  op.replaceAllUsesWith(
      buildLossGradient(builder, op, builder.iota(shapeOf(op.getLogits()), 1)));
  op.erase();
}

struct ExpandLossesPass : impl::ExpandLossesBase<ExpandLossesPass> {
  void runOnOperation() override {
    getOperation().walk([](Operation *op) {
      if (auto loss = dyn_cast<CrossEntropyOp>(op))
        expand(loss);
      else if (auto grad = dyn_cast<CrossEntropyGradOp>(op))
        expand(grad);
    });
  }
};

} // namespace

Value buildLossGradient(Builder &builder, CrossEntropyGradOp::Adaptor op,
                        Value columns) {
  Rows rows(builder, op);
  Value lse = builder.cast(rows.column(op.getLse()), rows.wide);
  Value grad = builder.cast(rows.column(op.getGrad()), rows.wide);
  Value probability = builder.map<ExpOp>(
      builder.map<SubOp>(builder.cast(op.getLogits(), rows.wide), lse));
  Value isTarget = builder.map<EqOp>(columns, rows.targets);
  Value error =
      builder.map<SubOp>(probability, builder.cast(isTarget, rows.wide));
  return builder.cast(rows.onlyCounted(builder.map<MulOp>(error, grad)),
                      elementOf(op.getLogits()));
}

} // namespace dsx
