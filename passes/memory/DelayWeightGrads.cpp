// A matmul between two kernels that read the same tensors keeps them apart. One
// that gives a weight's gradient is in no hurry. No size is looked at, so ranks
// that compile apart order their reductions alike.

#include "passes/Passes.h"
#include "passes/analysis/Costs.h"
#include "passes/analysis/GradientFlow.h"
#include "passes/analysis/Order.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_DELAYWEIGHTGRADS
#include "passes/Passes.h.inc"

namespace {

/// Both of each of a layer's queries, keys and values. The gradient of a
/// delayed matmul's output is held meanwhile.
constexpr int mostMatmulsPassed = 6;

bool isElementwise(Operation *op) { return op->hasTrait<trait::Elementwise>(); }

Value skipRearrangements(Value value) {
  while (isa<ReshapeOp, TransposeOp>(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

/// If `input` is recomputed, the values of its size that it comes from.
llvm::SetVector<Value> listSources(Value input) {
  llvm::SetVector<Value> sources;
  input = skipRearrangements(input);
  if (isElementwise(input.getDefiningOp()))
    sources.insert(input);
  for (size_t next = 0; next < sources.size(); ++next)
    if (Operation *op = sources[next].getDefiningOp(); isElementwise(op))
      for (Value operand : op->getOperands())
        if (shapeOf(operand) == shapeOf(input))
          sources.insert(operand);
  return sources;
}

/// The first heavy op after the kernel that `matmul` should follow, or null.
Operation *findPlace(MatmulOp matmul, const llvm::SetVector<Value> &sources,
                     const Contents &contents) {
  bool shares = false;
  int passed = 0;
  for (Operation *op = matmul->getNextNode(); op; op = op->getNextNode()) {
    if (isHeavy(op) || op->hasTrait<trait::Moves>()) {
      if (shares)
        return op;
      if (!isa<MatmulOp>(op) || ++passed > mostMatmulsPassed)
        return nullptr;
    }
    shares |= isElementwise(op) &&
              contents.of(op->getResult(0)) == Content::Gradient &&
              llvm::any_of(op->getOperands(), [&](Value operand) {
                return sources.contains(operand);
              });
  }
  return nullptr;
}

/// A view that stayed behind would end the kernel that makes its operand.
void sinkViews(Operation *user) {
  for (Value operand : user->getOperands()) {
    Operation *view = operand.getDefiningOp();
    if (!isa<ReshapeOp, TransposeOp>(view))
      continue;
    view->moveBefore(*llvm::min_element(view->getUsers(), comesBefore));
    sinkViews(view);
  }
}

struct DelayWeightGradsPass : impl::DelayWeightGradsBase<DelayWeightGradsPass> {
  void runOnOperation() override {
    Contents contents(getOperation());
    for (FuncOp function : getOperation().getOps<FuncOp>()) {
      if (function.getKind() != "backward")
        continue;
      // The first gather has only the first matmul to run under. The last goes
      // first, so that those with one place keep their order.
      auto matmuls = llvm::to_vector(function.getOps<MatmulOp>());
      for (MatmulOp matmul : llvm::reverse(llvm::drop_begin(
               matmuls, std::min<size_t>(matmuls.size(), 1)))) {
        if (!isWeightGradient(matmul))
          continue;
        bool isLeft = contents.of(matmul.getRhs()) == Content::Gradient;
        Value input = matmul->getOperand(isLeft ? 0 : 1);
        if (Operation *place =
                findPlace(matmul, listSources(input), contents)) {
          sinkWithUsers(matmul, place);
          sinkViews(matmul);
        }
      }
    }
  }
};

} // namespace
} // namespace dsx
