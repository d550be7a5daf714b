// Before its experts a token is repeated and its copies sorted, and after them
// they are sorted back and summed. Each pair becomes one pass over the rows.

#include "dialect/Builder.h"
#include "passes/Passes.h"
#include "passes/analysis/Liveness.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_MERGEPERMUTATIONS
#include "passes/Passes.h.inc"

namespace {

bool hasWideRows(Value rows) {
  return shapeOf(rows).back().getConstant().value_or(0) > 1 &&
         isa<FloatType>(elementOf(rows));
}

Value take(Builder &builder, Value table, Value rows, TensorType like) {
  Shape shape(shapeOf(rows));
  shape.back() = shapeOf(table).back();
  return TakeOp::create(builder,
                        like.withShape(shape).withElementType(elementOf(table)),
                        table, rows);
}

/// Computes an expression of shape `[tokens, choices, h]` in sorted order.
class SortedExpression {
public:
  SortedExpression(DispatchOp dispatch, Value root)
      : dispatch(dispatch), builder(dispatch), shape(shapeOf(root)),
        count(shapeOf(dispatch)[0]) {}

  /// Whether its op is done on the sorted rows instead.
  static bool isInner(Value value) {
    Operation *op = value.getDefiningOp();
    return isa<BroadcastOp>(op) ||
           (op->hasTrait<trait::Elementwise>() && value.hasOneUse() &&
            shapeOf(value).size() == 3 && !isa<HashOp>(op) &&
            llvm::all_of(typeOf(value).getLayout(), [](AxisLayout layout) {
              return layout.kind != LayoutKind::Partial;
            }));
  }

  /// The result broadcasts to the sorted rows.
  Value sort(Value value) {
    Operation *op = value.getDefiningOp();
    Shape own = padShape(shapeOf(value), 3);
    if (own[0] == 1 && own[1] == 1)
      return builder.reshape(value, {1, own[2]});
    if (isa<BroadcastOp>(op))
      return sort(op->getOperand(0));
    if (!isInner(value) || own != shape)
      return sortLeaf(value, own);
    auto operands = llvm::map_to_vector(
        op->getOperands(), [&](Value operand) { return sort(operand); });
    Shape joined;
    for (Value operand : operands)
      joined = broadcastShapes(joined, shapeOf(operand)).value_or(joined);
    Operation *copy = builder.clone(*op);
    copy->setOperands(operands);
    copy->getResult(0).setType(
        dispatch.getType().withShape(joined).withElementType(elementOf(value)));
    return copy->getResult(0);
  }

private:
  /// `column` broadcasts to `[tokens, choices, 1]`.
  Value sortColumn(Value column) {
    column = builder.reshape(builder.broadcast(column, {shape[0], shape[1], 1}),
                             {count, 1});
    return DispatchOp::create(builder,
                              deriveType(elementOf(column), {count, 1},
                                         {column, dispatch.getOrder()}),
                              column, dispatch.getOrder());
  }

  Value sortLeaf(Value leaf, ArrayRef<Size> own) {
    if (own[2] == 1)
      return sortColumn(leaf);
    Size rows = own[0] * own[1];
    Value numbers =
        builder.reshape(builder.iota({rows}, 0), {own[0], own[1], 1});
    TensorType like =
        deriveType(elementOf(leaf), {}, {leaf, dispatch.getOrder()});
    return take(builder, builder.reshape(leaf, {rows, own[2]}),
                sortColumn(numbers), like);
  }

  DispatchOp dispatch;
  Builder builder;
  Shape shape;
  Size count;
};

void mergeDispatch(DispatchOp dispatch) {
  auto reshape = dispatch.getRows().getDefiningOp<ReshapeOp>();
  Value root = reshape ? reshape.getInput() : nullptr;
  if (!root || !hasWideRows(dispatch) || shapeOf(root).size() != 3 ||
      shapeOf(root).back() != shapeOf(dispatch).back() ||
      !SortedExpression::isInner(root))
    return;
  Value sorted = SortedExpression(dispatch, root).sort(root);
  if (sorted.getType() == dispatch.getType())
    dispatch.replaceAllUsesWith(sorted);
}

void mergeCombine(CombineOp combine) {
  auto reshape = combine->hasOneUse()
                     ? dyn_cast<ReshapeOp>(*combine->user_begin())
                     : nullptr;
  if (!reshape || !hasWideRows(combine) ||
      shapeOf(reshape).back() != shapeOf(combine).back() ||
      !llvm::all_of(reshape->getUsers(), isFusible))
    return;
  Builder builder(reshape);
  Size count = shapeOf(combine)[0];
  Value places = CombineOp::create(
      builder, combine.getOrder().getType().withShape({count, 1}),
      builder.reshape(builder.iota({count}, 0), {count, 1}),
      combine.getOrder());
  Shape shape(shapeOf(reshape));
  shape.back() = 1;
  reshape.replaceAllUsesWith(take(builder, combine.getRows(),
                                  builder.reshape(places, shape),
                                  reshape.getType()));
}

struct MergePermutationsPass
    : impl::MergePermutationsBase<MergePermutationsPass> {
  void runOnOperation() override {
    for (FuncOp function : getOperation().getOps<FuncOp>()) {
      llvm::for_each(llvm::to_vector(function.getOps<DispatchOp>()),
                     mergeDispatch);
      llvm::for_each(llvm::to_vector(function.getOps<CombineOp>()),
                     mergeCombine);
      eraseDeadOps(function);
    }
  }
};

} // namespace
} // namespace dsx
