// Sweeps until nothing changes, since messages go both ways through the stages.

#include "passes/analysis/Contents.h"

using namespace mlir;

namespace dsx {

Contents::Contents(ModuleOp module) {
  for (bool changed = true; std::exchange(changed, false);)
    module.walk([&](Operation *op) { changed |= visit(op); });
}

bool Contents::visit(Operation *op) {
  Content content = isa<UnpackOp>(op) ? Content::Activation : Content::Given;
  if (bringsGradient(*op))
    content = Content::Gradient;
  for (Value operand : op->getOperands())
    content = std::max(content, of(operand));
  bool learnt = false;
  if (isa<SendOp, ReceiveOp, SaveOp, SavedOp>(op)) {
    int64_t stage = isa<SendOp, ReceiveOp>(op)
                        ? -1
                        : op->getParentOfType<FuncOp>().getNumber().value_or(0);
    Content &known = ports[{stage, op->getAttr("index")}];
    learnt = content > known;
    content = known = std::max(content, known);
  }
  for (Value result : op->getResults()) {
    auto token = dyn_cast<TokenType>(result.getType());
    auto type =
        token ? token.getPayload() : dyn_cast<TensorType>(result.getType());
    if (type && isa<FloatType>(type.getElementType()))
      contents[result] = content;
  }
  return learnt;
}

} // namespace dsx
