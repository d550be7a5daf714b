// Mixed precision, in one walk over each function.
//
// Every f32 value keeps its meaning. Some get a twin in 16 bits, which matmuls
// read and write; a value that is computed as its twin is widened again for the
// ops that stay in f32, and that cast later fuses with them. Under fp16 the
// twin of a gradient, and only the twin, is multiplied by the loss scale. So a
// custom backward need not be linear, and nothing has to be unscaled
// afterwards.

#include "dialect/Builder.h"
#include "passes/Passes.h"
#include "passes/analysis/GradientFlow.h"
#include "passes/analysis/Liveness.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_SETPRECISION
#include "passes/Passes.h.inc"

namespace {

bool isWide(Value value) {
  auto type = dyn_cast<TensorType>(value.getType());
  return type && type.getElementType().isF32();
}

bool isAten(Operation *op, StringRef name) {
  auto aten = dyn_cast<AtenOp>(op);
  return aten && aten.getOp() == name;
}

/// Whether the op's first operand is a gradient, and its results linear in it.
bool isBackwardOfMatmul(Operation *op) {
  return isa<AttentionGradOp>(op) || isAten(op, "aten::convolution_backward");
}

/// Whether the op is linear in each of its first two operands.
bool isBilinear(Operation *op) {
  return isa<MatmulOp, GroupedMatmulOp, GroupedMatmulGradOp>(op);
}

bool isMatmul(Operation *op) {
  return isBilinear(op) || isa<AttentionOp>(op) ||
         isAten(op, "aten::convolution") || isBackwardOfMatmul(op);
}

/// Attention's log-sum-exp, and its mask: in 16 bits, the large numbers that
/// hide keys would be infinite, or too small to hide all the keys of a query
/// alike. And the scales of a quantized weight.
bool staysWide(OpOperand &operand) {
  unsigned number = operand.getOperandNumber();
  if (isa<DequantizeOp>(operand.getOwner()))
    return true;
  if (isa<AttentionGradOp>(operand.getOwner()))
    return number == 2 || number == 6;
  return isa<AttentionOp>(operand.getOwner()) && number == 3;
}

/// Refuses models that the precision would not act on as promised.
LogicalResult checkModel(ModuleOp module, FloatType narrow) {
  auto parameters = module.getOps<ParameterOp>();
  bool anyWide = parameters.empty();
  for (ParameterOp parameter : parameters) {
    Type stored = parameter.getType().getElementType();
    if (stored.isF16() || stored.isBF16())
      return parameter.emitError()
             << parameter.getSymName() << " is " << stored
             << ", but master weights are f32; export the model in f32, or "
                "leave the precision unset";
    anyWide |= stored.isF32();
  }
  if (!anyWide)
    return emitError(
        module.getLoc(),
        "the precision acts on f32 parameters, and this model has "
        "none; convert it with .float(), or leave the precision unset");
  return failure(
      module
          .walk([&](Operation *op) -> WalkResult {
            if (!narrow.isF16() || !isMatmul(op) || op->getNumResults() == 0 ||
                elementOf(op->getResult(0)) != narrow)
              return success();
            return op->emitError(
                "the model computes this in fp16 by itself, where the loss "
                "scale "
                "cannot reach its gradient; remove the autocast or the cast");
          })
          .wasInterrupted());
}

class Narrowing {
public:
  Narrowing(FuncOp function, FloatType narrow)
      : function(function), narrow(narrow) {}

  void run() {
    SmallVector<Operation *> weightCasts;
    for (Operation *op :
         llvm::to_vector(llvm::make_pointer_range(*function.getBody()))) {
      classify(op);
      if (op->getNumResults() == 0 || !isWide(op->getResult(0)))
        continue;
      if (isa<WeightOp, DequantizeOp>(op))
        weightCasts.push_back(computeNarrow(op).getDefiningOp());
      else if (auto matmul = dyn_cast<MatmulOp>(op); matmul && suits(op))
        narrowMatmul(matmul);
      else if (isMatmul(op) ? suits(op) : rearrangesTwin(op))
        computeNarrow(op);
    }
    eraseDeadCasts(weightCasts);
  }

private:
  bool isGradient(Value value) const { return gradients.contains(value); }

  void classify(Operation *op) {
    auto uses = [&](const DenseSet<Value> &set) {
      return llvm::any_of(op->getOperands(),
                          [&](Value operand) { return set.contains(operand); });
    };
    if (isa<CotangentOp>(op) || uses(gradients))
      gradients.insert_range(op->getResults());
    if (isa<CotangentOp, WeightOp>(op) || uses(learned))
      learned.insert_range(op->getResults());
  }

  /// Matmuls of inputs and buffers alone, such as rotary angles, need their
  /// digits. One of two gradients would be scaled twice.
  bool suits(Operation *op) const {
    // It must see the very operands that gave the log-sum-exp.
    if (auto attention = dyn_cast<AttentionGradOp>(op);
        attention &&
        !attended.contains(
            {attention.getQuery(), attention.getKey(), attention.getValue()}))
      return false;
    ValueRange factors = op->getOperands();
    if (isBilinear(op))
      factors = factors.take_front(2);
    auto scaled =
        llvm::count_if(factors, [&](Value v) { return isGradient(v); });
    bool linear = isBilinear(op) ||
                  (isBackwardOfMatmul(op) && isGradient(factors.front()));
    return scaled <= (linear ? 1 : 0) &&
           llvm::any_of(factors, [&](Value v) { return learned.contains(v); });
  }

  /// Such an op gives the same in 16 bits, on half the bytes.
  bool rearrangesTwin(Operation *op) const {
    return (op->hasTrait<trait::View>() || isa<EmbeddingOp, CombineOp>(op)) &&
           widened.contains(op->getOperand(0)) &&
           isGradient(op->getOperand(0)) == isGradient(op->getResult(0));
  }

  /// Multiplies a gradient by the loss scale, or by its inverse.
  Value rescale(Builder &builder, Value value, bool up) {
    if (!narrow.isF16())
      return value;
    if (!scale) {
      Builder start(&*findBackward(function));
      start.setInsertionPointAfter(&*findBackward(function));
      scale = LossScaleOp::create(start, typeOf(value).withShape({}));
      inverse = start.map<DivOp>(start.scalar(1, scale), scale);
    }
    return builder.map<MulOp>(value, up ? scale : inverse);
  }

  /// A new cast stands right after the value, where it fuses with its producer.
  Value getTwin(Value value) {
    if (Value known = twins.lookup(value))
      return known;
    Operation *op = value.getDefiningOp();
    Builder builder(op);
    if (isa<BroadcastOp, ReshapeOp, TransposeOp, DispatchOp>(op)) {
      Value input = getTwin(op->getOperand(0));
      builder.setInsertionPointAfter(op);
      Operation *view = builder.clone(*op);
      view->setOperand(0, input);
      view->getResult(0).setType(typeOf(value).withElementType(narrow));
      return twins[value] = view->getResult(0);
    }
    builder.setInsertionPointAfter(op);
    Value scaled = value;
    if (isGradient(value) && narrow.isF16()) {
      Value product = rescale(builder, value, /*up=*/true);
      // The first cotangent comes before the scale.
      if (product.getDefiningOp()->isBeforeInBlock(inverse.getDefiningOp()))
        product.getDefiningOp()->moveAfter(inverse.getDefiningOp());
      builder.setInsertionPointAfterValue(product);
      scaled = product;
    }
    return twins[value] = builder.cast(scaled, narrow);
  }

  /// Makes `op` work on twins, and returns its first result widened.
  Value computeNarrow(Operation *op) {
    if (auto attention = dyn_cast<AttentionOp>(op))
      attended.insert(
          {attention.getQuery(), attention.getKey(), attention.getValue()});
    Builder builder(op);
    bool scaled =
        llvm::any_of(op->getOperands(), [&](Value v) { return isGradient(v); });
    for (OpOperand &operand : op->getOpOperands())
      if (isWide(operand.get()) && !staysWide(operand))
        operand.set(getTwin(operand.get()));
    builder.setInsertionPointAfter(op);
    Value first;
    // The log-sum-exp of attention is f32 in any case.
    for (Value result : op->getResults().drop_back(isa<AttentionOp>(op))) {
      TensorType type = typeOf(result);
      auto attention = dyn_cast<AttentionGradOp>(op);
      bool ofMask = attention && result == attention.getMaskGrad();
      if (!ofMask)
        result.setType(type.withElementType(narrow));
      auto cast = CastOp::create(builder, type, result);
      Value wide = scaled ? rescale(builder, cast, /*up=*/false) : cast;
      result.replaceAllUsesExcept(wide, cast);
      if (!ofMask) {
        twins[wide] = result;
        widened.insert(wide);
      }
      learned.insert(wide);
      if (scaled)
        gradients.insert(wide);
      first = first ? first : wide;
    }
    return first;
  }

  /// Only a bias is added in 16 bits. Other addends are running sums.
  void narrowMatmul(MatmulOp op) {
    // Under fp16 a kernel has to take the loss scale out in any case.
    if (narrow.isBF16() && op.getType().getRank() == 2 &&
        isWeightGradient(op)) {
      for (OpOperand &factor : op->getOpOperands().take_front(2))
        factor.set(getTwin(factor.get()));
      return;
    }
    Value addend = op.getAddend();
    if (!addend || (widened.contains(addend) && !isGradient(op) &&
                    shapeOf(addend) != shapeOf(op))) {
      computeNarrow(op);
      return;
    }
    bool sumsGradients = isGradient(op);
    op.getAddendMutable().clear();
    Value matmul = computeNarrow(op);
    Builder builder(op);
    builder.setInsertionPointAfterValue(matmul);
    Value sum = builder.map<AddOp>(matmul, addend);
    matmul.replaceAllUsesExcept(sum, sum.getDefiningOp());
    learned.insert(sum);
    if (sumsGradients)
      gradients.insert(sum);
  }

  /// A weight's first use decides its bucket and when it is gathered, so the
  /// casts that remain move to theirs.
  void eraseDeadCasts(ArrayRef<Operation *> weightCasts) {
    DenseSet<Operation *> casts(llvm::from_range, weightCasts);
    eraseDeadOps(function);
    for (Operation *op :
         llvm::to_vector(llvm::make_pointer_range(*function.getBody())))
      for (Value operand : op->getOperands())
        if (casts.erase(operand.getDefiningOp()))
          operand.getDefiningOp()->moveBefore(op);
  }

  FuncOp function;
  FloatType narrow;
  /// Values that depend on a cotangent, and on a cotangent or a weight.
  DenseSet<Value> gradients, learned;
  DenseMap<Value, Value> twins;
  /// Values that are computed from their twins.
  DenseSet<Value> widened;
  /// The queries, keys and values of attention that runs on twins.
  DenseSet<std::tuple<Value, Value, Value>> attended;
  Value scale, inverse;
};

struct SetPrecisionPass : impl::SetPrecisionBase<SetPrecisionPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (precision != "bf16" && precision != "fp16") {
      emitError(module.getLoc(), "the precision must be bf16 or fp16");
      return signalPassFailure();
    }
    mlir::Builder builder(module);
    FloatType narrow =
        precision == "bf16" ? builder.getBF16Type() : builder.getF16Type();
    if (failed(checkModel(module, narrow)))
      return signalPassFailure();
    module->setAttr(precisionAttrName, TypeAttr::get(narrow));
    for (FuncOp function : module.getOps<FuncOp>())
      Narrowing(function, narrow).run();
  }
};

} // namespace
} // namespace dsx
