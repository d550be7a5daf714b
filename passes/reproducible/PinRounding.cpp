// Notes what decides an op's rounding, while the step is still that of one
// device.

#include "dialect/Builder.h"
#include "passes/Passes.h"
#include "passes/analysis/GradientFlow.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_PINROUNDING
#include "passes/Passes.h.inc"

namespace {

bool swapsLastTwo(Value value) {
  auto transpose = value.getDefiningOp<TransposeOp>();
  if (!transpose || typeOf(value).getRank() < 2)
    return false;
  return transpose.getPermutation().end()[-2] == typeOf(value).getRank() - 1;
}

void pinOperands(Operation *op) {
  SmallVector<int64_t> transposed;
  for (OpOperand &operand : op->getOpOperands())
    if (swapsLastTwo(operand.get()))
      transposed.push_back(operand.getOperandNumber());
  op->setAttr(transposedAttrName,
              DenseI64ArrayAttr::get(op->getContext(), transposed));
}

/// Under mixed precision it is cast, and perhaps scaled.
bool isOfLookups(Value term) {
  Operation *op = term.getDefiningOp();
  while (isa<CastOp, MulOp, DivOp>(op))
    op = op->getOperand(0).getDefiningOp();
  return isa<EmbeddingGradOp>(op);
}

/// Whether takeTerms would find one that `isOfLookups`.
bool hasLookups(Value sum) {
  Operation *op = sum.getDefiningOp();
  if (isa<AddOp>(op))
    return llvm::any_of(op->getOperands(), hasLookups);
  auto matmul = dyn_cast<MatmulOp>(op);
  return matmul && matmul.getAddend() ? hasLookups(matmul.getAddend())
                                      : isOfLookups(sum);
}

void separateLookups(GradientOp gradient) {
  std::array<Value, 2> sums;
  Builder builder(gradient);
  for (const SumTerm &term : takeTerms(gradient.getValueMutable())) {
    Value &sum = sums[isOfLookups(term.value) ? 1 : 0];
    // A term may appear twice.
    bool follows =
        sum && term.value.getDefiningOp()->isBeforeInBlock(sum.getDefiningOp());
    builder.setInsertionPointAfterValue(follows ? sum : term.value);
    sum = sum ? builder.map<AddOp>(sum, term.value) : term.value;
  }
  builder.setInsertionPoint(gradient);
  for (Value sum : sums)
    if (sum)
      GradientOp::create(builder, gradient.getTargetAttr(), sum);
  gradient.erase();
}

struct PinRoundingPass : impl::PinRoundingBase<PinRoundingPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    for (ParameterOp parameter : module.getOps<ParameterOp>()) {
      if (parameter.getFrozen() || parameter.getType().getElementBytes() <= 4)
        continue;
      emitError(parameter.getLoc())
          << "reproducible=True adds gradients up to about the precision of "
          << "f32, and `" << parameter.getSymName() << "` is "
          << parameter.getType().getElementType()
          << "; train it in float32, or drop reproducible=True";
      return signalPassFailure();
    }
    module->setAttr(reproducibleAttrName, UnitAttr::get(&getContext()));
    int64_t streams = 0;
    for (FuncOp function : module.getOps<FuncOp>()) {
      for (GradientOp gradient : llvm::to_vector(function.getOps<GradientOp>()))
        if (hasLookups(gradient.getValue()))
          separateLookups(gradient);
      for (Operation &op : *function.getBody()) {
        if (callsLibrary(&op))
          pinOperands(&op);
        if (isa<AtenOp>(op) && hasOwnEffects(&op))
          op.setAttr(streamAttrName,
                     mlir::Builder(module).getI64IntegerAttr(streams++));
      }
    }
  }
};

} // namespace
} // namespace dsx
