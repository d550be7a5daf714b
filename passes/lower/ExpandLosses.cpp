// Writes cross-entropy and its gradient as elementwise ops and reductions.

#include "dialect/Builder.h"
#include "passes/Passes.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_EXPANDLOSSES
#include "passes/Passes.h.inc"

namespace {

/// The pieces that both directions need. Vectors become columns, `[n, 1]`.
class Expansion {
public:
  template <typename Op>
  explicit Expansion(Op op)
      : builder(op), rows(shapeOf(op.getLogits())[0]),
        wide(elementOf(op.getLogits()).isF64() ? Type(builder.getF64Type())
                                               : builder.getF32Type()),
        logits(op.getLogits()), targets(column(op.getTargets())),
        counted(builder.map<NeOp>(
            targets, builder.integer(op.getIgnoreAttr().getInt()))) {}

  void forward(CrossEntropyOp op) {
    // libtorch's gather raises for a target that is out of range.
    Value indices = builder.map<SelectOp>(counted, targets, builder.integer(0));
    MLIRContext *context = builder.getContext();
    ArrayAttr arguments = builder.getArrayAttr(
        {OperandAttr::get(context, 0), builder.getI64IntegerAttr(1),
         OperandAttr::get(context, 1), builder.getBoolAttr(false)});
    TensorType type =
        deriveType(elementOf(logits), {rows, 1}, {logits, targets});
    Value picked = AtenOp::create(builder, type, {logits, indices},
                                  "aten::gather", arguments, nullptr, nullptr)
                       .getResult(0);

    Value scores = builder.cast(logits, wide);
    Value largest = builder.reduce("max", scores, {1});
    Value sum = builder.reduce(
        "sum", builder.map<ExpOp>(builder.map<SubOp>(scores, largest)), {1});
    Value logSum = builder.map<LogOp>(sum);
    Value lse = builder.map<AddOp>(largest, logSum);
    // In this order, so that a small loss beside large logits keeps its digits.
    Value margin = builder.map<SubOp>(largest, builder.cast(picked, wide));
    Value loss = onlyCounted(builder.map<AddOp>(margin, logSum));
    replace({op.getLoss(), op.getLse()}, {loss, lse});
  }

  void backward(CrossEntropyGradOp op) {
    Value lse = builder.cast(column(op.getLse()), wide);
    Value grad = builder.cast(column(op.getGrad()), wide);
    Value probability =
        builder.map<ExpOp>(builder.map<SubOp>(builder.cast(logits, wide), lse));
    Value isTarget =
        builder.map<EqOp>(builder.iota(shapeOf(logits), 1), targets);
    Value error = builder.map<SubOp>(probability, builder.cast(isTarget, wide));
    replace({op.getResult()}, {onlyCounted(builder.map<MulOp>(error, grad))});
  }

private:
  Value column(Value vector) { return builder.reshape(vector, {rows, 1}); }

  Value onlyCounted(Value value) {
    return builder.map<SelectOp>(counted, value, builder.scalar(0, value));
  }

  /// All casts come before any reshape, so that they join one fusion.
  void replace(ArrayRef<Value> results, SmallVector<Value> values) {
    for (auto [result, value] : llvm::zip(results, values))
      value = builder.cast(value, elementOf(result));
    for (auto [index, value] : llvm::enumerate(values)) {
      Value result = results[index];
      result.replaceAllUsesWith(builder.reshape(value, shapeOf(result)));
    }
    results.front().getDefiningOp()->erase();
  }

  Builder builder;
  Size rows;
  Type wide;
  Value logits, targets, counted;
};

struct ExpandLossesPass : impl::ExpandLossesBase<ExpandLossesPass> {
  void runOnOperation() override {
    getOperation().walk([](Operation *op) {
      if (auto loss = dyn_cast<CrossEntropyOp>(op))
        Expansion(loss).forward(loss);
      else if (auto grad = dyn_cast<CrossEntropyGradOp>(op))
        Expansion(grad).backward(grad);
    });
  }
};

} // namespace
} // namespace dsx
