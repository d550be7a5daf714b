// A vocabulary's weights and their gradient are often the two largest tensors
// of a step. With the right matmul first they are never held together.

#include "passes/Passes.h"
#include "passes/analysis/Order.h"
#include "passes/analysis/WeightGathers.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_ORDERPRODUCTS
#include "passes/Passes.h.inc"

namespace {

/// The input's gradient is held for longer, so it must be this much narrower
/// than the output's. Sizes of a batch cannot count: ranks differ in them.
constexpr int64_t leastNarrowing = 8;

bool narrowsByGatheredWeights(MatmulOp matmul) {
  auto wait = skipViews(matmul.getRhs()).getDefiningOp<WaitOp>();
  std::optional<int64_t> terms = shapeOf(matmul.getLhs()).back().getConstant();
  std::optional<int64_t> width = shapeOf(matmul).back().getConstant();
  return wait && findGatheredRead(wait.getToken().getDefiningOp()) && terms &&
         width && *terms / leastNarrowing >= *width && !matmul.getAddend();
}

struct OrderProductsPass : impl::OrderProductsBase<OrderProductsPass> {
  void runOnOperation() override {
    for (FuncOp function : getOperation().getOps<FuncOp>()) {
      if (function.getKind() != "backward")
        continue;
      MatmulOp previous;
      for (MatmulOp matmul : llvm::to_vector(function.getOps<MatmulOp>())) {
        auto sharesGradient = [&](Value operand) {
          return skipViews(operand) == skipViews(matmul.getLhs());
        };
        if (previous && narrowsByGatheredWeights(matmul) &&
            llvm::any_of(previous->getOperands(), sharesGradient))
          hoistWithOperands(matmul, previous);
        else
          previous = matmul;
      }
    }
  }
};

} // namespace
} // namespace dsx
