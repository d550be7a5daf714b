// Local rewrites that leave less to compute and copy. Each takes an op and
// returns the value to replace it with, or null.

#include "passes/simplify/Simplify.h"
#include "dialect/Builder.h"

#include "passes/Passes.h"
#include "passes/analysis/Liveness.h"
#include "passes/analysis/Order.h"

#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_SIMPLIFY
#include "passes/Passes.h.inc"

namespace {

Value refill(Builder &builder, ConstantOp constant, ArrayRef<Size> shape) {
  return ConstantOp::create(builder, constant.getType().withShape(shape),
                            constant.getValue());
}

/// The op that defines `value`, if it is an `Op` and nothing else uses it.
template <typename Op>
Op matchSoleUse(Value value) {
  return value.hasOneUse() ? value.getDefiningOp<Op>() : nullptr;
}

Value simplifyTranspose(Builder &builder, TransposeOp op) {
  ArrayRef<int64_t> permutation = op.getPermutation();
  if (llvm::is_sorted(permutation))
    return op.getInput();
  if (auto inner = op.getInput().getDefiningOp<TransposeOp>())
    return builder.transpose(inner.getInput(),
                             llvm::map_to_vector(permutation, [&](int64_t dim) {
                               return inner.getPermutation()[dim];
                             }));
  if (isReproducible(op))
    return nullptr;
  // A weight's gradient is then computed in the layout of the weight.
  if (auto grouped = matchSoleUse<GroupedMatmulGradOp>(op.getInput());
      grouped && permutation.equals({0, 2, 1})) {
    builder.setInsertionPoint(grouped);
    builder.setLoc(grouped.getLoc());
    return GroupedMatmulGradOp::create(builder, op.getType(), grouped.getGrad(),
                                       grouped.getRows(), grouped.getCounts());
  }
  auto matmul = matchSoleUse<MatmulOp>(op.getInput());
  if (!matmul || matmul.getAddend() || permutation.size() != 2)
    return nullptr;
  // A matmul reads it turned at no cost, and a codec wants its rows as they
  // are.
  if (llvm::all_of(op->getUsers(), llvm::IsaPred<MatmulOp>))
    return nullptr;
  builder.setInsertionPoint(matmul);
  builder.setLoc(matmul.getLoc());
  Value lhs = builder.transpose(matmul.getRhs(), permutation);
  Value rhs = builder.transpose(matmul.getLhs(), permutation);
  return MatmulOp::create(builder, op.getType(), lhs, rhs, Value());
}

Value simplifyView(Builder &builder, Operation *op) {
  Value input = op->getOperand(0);
  ArrayRef<Size> shape = shapeOf(op->getResult(0));
  if (auto constant = input.getDefiningOp<ConstantOp>())
    return refill(builder, constant, shape);
  if (auto transpose = dyn_cast<TransposeOp>(op))
    return simplifyTranspose(builder, transpose);
  if (shapeOf(input) == shape)
    return input;
  Operation *inner = input.getDefiningOp();
  if (!inner || inner->getName() != op->getName())
    return nullptr;
  if (isa<ReshapeOp>(op))
    return builder.reshape(inner->getOperand(0), shape);
  if (isa<BroadcastOp>(op))
    return builder.broadcast(inner->getOperand(0), shape);
  auto slice = cast<SliceOp>(op), first = cast<SliceOp>(inner);
  if (slice.getDim() != first.getDim())
    return nullptr;
  return builder.slice(first.getInput(), slice.getDimAttr().getInt(),
                       first.getStart().getValue() +
                           slice.getStart().getValue(),
                       shape[slice.getDim()]);
}

Value simplifyConcat(Builder &builder, ConcatOp op) {
  auto inputs = llvm::filter_to_vector(op.getInputs(), [&](Value input) {
    return shapeOf(input)[op.getDim()] != 0;
  });
  if (inputs.size() == 1)
    return inputs.front();
  if (inputs.empty() || inputs.size() == op.getInputs().size())
    return nullptr;
  return builder.concat(inputs, op.getDimAttr().getInt());
}

/// Computes on operands as they were before a broadcast, and broadcasts after.
Value sinkBroadcasts(Builder &builder, Operation *op) {
  SmallVector<Value> operands(op->getOperands());
  Shape shape;
  for (Value &operand : operands) {
    auto constant = operand.getDefiningOp<ConstantOp>();
    if (auto broadcast = operand.getDefiningOp<BroadcastOp>())
      operand = broadcast.getInput();
    else if (constant && !shapeOf(constant).empty())
      operand = refill(builder, constant, {});
    shape = broadcastShapes(shape, shapeOf(operand)).value_or(shape);
  }
  if (llvm::equal(operands, op->getOperands()))
    return nullptr;
  TensorType type = typeOf(op->getResult(0));
  Operation *small = builder.OpBuilder::create(
      op->getLoc(), op->getName().getIdentifier(), operands,
      type.withShape(shape), op->getAttrs());
  return builder.broadcast(small->getResult(0), type.getShape());
}

/// The operand that an elementwise op returns unchanged, if there is one.
Value findIdentity(Operation *op) {
  Value first = op->getOperand(0), last = op->getOperands().back();
  if (isa<CastOp>(op)) {
    Type element = elementOf(op->getResult(0));
    // 16-bit floats come back from f32 as they were.
    if (auto inner = first.getDefiningOp<CastOp>();
        inner && elementOf(first).isF32() &&
        isa<Float16Type, BFloat16Type>(element))
      first = inner.getInput();
    return elementOf(first) == element ? first : nullptr;
  }
  if (isa<SelectOp>(op)) {
    std::optional<double> condition = matchConstant(first);
    return condition ? op->getOperand(*condition != 0 ? 1 : 2) : nullptr;
  }
  double neutral = isa<AddOp, SubOp, OrOp>(op) ? 0 : 1;
  bool commutes = isa<AddOp, MulOp, OrOp>(op) ||
                  (isa<AndOp>(op) && elementOf(first).isInteger(1));
  if ((commutes || isa<SubOp, DivOp>(op)) && matchConstant(last) == neutral)
    return first;
  return commutes && matchConstant(first) == neutral ? last : nullptr;
}

/// Gradients of slices are padded with zeros and then summed. Adding piece by
/// piece makes those zeros vanish.
Value addPieces(Builder &builder, AddOp op) {
  auto lhs = matchSoleUse<ConcatOp>(op.getLhs());
  auto rhs = matchSoleUse<ConcatOp>(op.getRhs());
  auto sameShape = [](Value a, Value b) { return shapeOf(a) == shapeOf(b); };
  if (!lhs || !rhs || lhs.getDim() != rhs.getDim() ||
      !llvm::equal(lhs.getInputs(), rhs.getInputs(), sameShape))
    return nullptr;
  SmallVector<Value> pieces;
  for (auto [left, right] : llvm::zip(lhs.getInputs(), rhs.getInputs()))
    pieces.push_back(builder.map<AddOp>(left, right));
  return builder.concat(pieces, lhs.getDimAttr().getInt());
}

/// The matmul or embedding gradient whose memory only `value` uses.
Operation *matchAccumulator(Value value) {
  if (auto reshape = matchSoleUse<ReshapeOp>(value))
    value = reshape.getInput();
  Operation *op = value.getDefiningOp();
  return value.hasOneUse() && isa_and_present<MatmulOp, EmbeddingGradOp>(op)
             ? op
             : nullptr;
}

/// Lets the later of two such results add into the earlier.
Value addInPlace(Builder &builder, AddOp op) {
  Operation *early = matchAccumulator(op.getLhs());
  Operation *late = matchAccumulator(op.getRhs());
  if (!early || !late || op.getLhs().getType() != op.getRhs().getType())
    return nullptr;
  if (comesBefore(late, early))
    std::swap(early, late);
  // Both ops take what they add to as an optional third operand.
  if (late->getNumOperands() > 2)
    return nullptr;
  builder.setInsertionPoint(late);
  Value base =
      builder.reshape(early->getResult(0), shapeOf(late->getResult(0)));
  Operation *sum = late->clone();
  sum->insertOperands(2, base);
  return builder.reshape(builder.insert(sum)->getResult(0), shapeOf(op));
}

Value simplifyElementwise(Builder &builder, Operation *op) {
  if (Value same = findIdentity(op))
    return builder.broadcast(same, shapeOf(op->getResult(0)));
  if (auto add = dyn_cast<AddOp>(op)) {
    if (Value sum = addPieces(builder, add))
      return sum;
    if (Value sum = isReproducible(op) ? nullptr : addInPlace(builder, add))
      return sum;
  }
  return sinkBroadcasts(builder, op);
}

Value simplify(Builder &builder, Operation *op) {
  if (op->hasTrait<trait::Elementwise>())
    return simplifyElementwise(builder, op);
  return llvm::TypeSwitch<Operation *, Value>(op)
      .Case<BroadcastOp, ReshapeOp, SliceOp, TransposeOp>(
          [&](Operation *view) { return simplifyView(builder, view); })
      .Case([&](ConcatOp concat) { return simplifyConcat(builder, concat); })
      .Case([](ReduceOp reduce) {
        return Domain::of(reduce).reduced.empty() ? reduce.getInput() : Value();
      })
      .Default(Value());
}

/// A pending sum may start at an op that folds away, such as a sum over a piece
/// of one element. What replaces it has to say so in its place.
Value keepPending(Builder &builder, Operation *op, Value simpler) {
  TensorType type = typeOf(simpler);
  for (AxisLayout layout : typeOf(op->getResult(0)).getLayout())
    if (layout.kind == LayoutKind::Partial)
      type = type.withAxis(layout);
  if (type == typeOf(simpler) || matchConstant(simpler) == 0)
    return simpler;
  if (simpler.use_empty()) {
    simpler.setType(type);
    return simpler;
  }
  bool saysSo = isa<ReshapeOp>(op) && op->getOperand(0) == simpler;
  return saysSo ? Value() : ReshapeOp::create(builder, type, simpler);
}

struct SimplifyPattern : RewritePattern {
  explicit SimplifyPattern(MLIRContext *context)
      : RewritePattern(MatchAnyOpTypeTag(), /*benefit=*/1, context) {}

  LogicalResult matchAndRewrite(Operation *op,
                                PatternRewriter &rewriter) const override {
    // A fusion's contents must keep the shapes that its domain was made from.
    if (!isa<FuncOp>(op->getParentOp()))
      return failure();
    Builder builder(op, rewriter.getListener());
    Value simpler = simplify(builder, op);
    simpler = simpler ? keepPending(builder, op, simpler) : nullptr;
    if (!simpler)
      return failure();
    rewriter.replaceOp(op, simpler);
    return success();
  }
};

struct SimplifyPass : impl::SimplifyBase<SimplifyPass> {
  void runOnOperation() override { simplifyModule(getOperation()); }
};

} // namespace

void simplifyModule(ModuleOp module) {
  RewritePatternSet set(module.getContext());
  set.add<SimplifyPattern>(module.getContext());
  FrozenRewritePatternSet patterns(std::move(set));
  GreedyRewriteConfig config;
  // A function is one block, so there is no control flow to simplify.
  config.setUseTopDownTraversal().setRegionSimplificationLevel(
      GreedySimplifyRegionLevel::Disabled);
  IRRewriter rewriter(module.getContext());
  for (FuncOp function : module.getOps<FuncOp>()) {
    // The IR is valid whether or not the rewrites converge.
    std::ignore = applyPatternsGreedily(function, patterns, config);
    DominanceInfo dominance(function);
    eliminateCommonSubExpressions(rewriter, dominance, function);
    eraseDeadOps(function);
  }
}

} // namespace dsx
