// A vocabulary's weights and their gradient are often the two largest tensors
// of a step. With the right product first they are never held together.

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

Operation *findViewed(Value value) {
  Operation *op = value.getDefiningOp();
  return op->hasTrait<trait::View>() ? findViewed(op->getOperand(0)) : op;
}

bool narrowsByGatheredWeights(MatmulOp product) {
  auto wait = dyn_cast<WaitOp>(findViewed(product.getRhs()));
  std::optional<int64_t> terms = shapeOf(product.getLhs()).back().getConstant();
  std::optional<int64_t> width = shapeOf(product).back().getConstant();
  return wait && findGatheredRead(wait.getToken().getDefiningOp()) && terms &&
         width && *terms / leastNarrowing >= *width && !product.getAddend();
}

struct OrderProductsPass : impl::OrderProductsBase<OrderProductsPass> {
  void runOnOperation() override {
    for (FuncOp function : getOperation().getOps<FuncOp>()) {
      if (function.getKind() != "backward")
        continue;
      MatmulOp previous;
      for (MatmulOp product : llvm::to_vector(function.getOps<MatmulOp>())) {
        auto sharesGradient = [&](Value operand) {
          return findViewed(operand) == findViewed(product.getLhs());
        };
        if (previous && narrowsByGatheredWeights(product) &&
            llvm::any_of(previous->getOperands(), sharesGradient))
          hoistWithOperands(product, previous);
        else
          previous = product;
      }
    }
  }
};

} // namespace
} // namespace dsx
