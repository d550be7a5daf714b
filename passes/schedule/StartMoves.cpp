// Turns each op that moves pieces into a collective and its wait.

#include "dialect/Builder.h"
#include "passes/Passes.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_STARTMOVES
#include "passes/Passes.h.inc"

namespace {

StringRef chooseCollective(Operation *op) {
  if (isa<RotateOp>(op))
    return SendNextOp::getOperationName();
  bool from = op->hasAttr("from"), to = op->hasAttr("to");
  if (isa<MigrateOp>(op) || (from && to))
    return AllToAllOp::getOperationName();
  if (from || to)
    return from ? AllGatherOp::getOperationName()
                : ReduceScatterOp::getOperationName();
  return op->hasAttr("sums") ? AllReduceOp::getOperationName()
                             : ReplicateOp::getOperationName();
}

struct StartMovesPass : impl::StartMovesBase<StartMovesPass> {
  void runOnOperation() override {
    getOperation().walk([](Operation *op) {
      if (!op->hasTrait<trait::Moves>())
        return;
      Builder builder(op);
      NamedAttrList attributes(op->getAttrDictionary());
      attributes.erase("sums");
      attributes.set("activation", builder.getUnitAttr());
      TensorType type = typeOf(op->getResult(0));
      Operation *start = builder.OpBuilder::create(
          op->getLoc(), builder.getStringAttr(chooseCollective(op)),
          op->getOperands(), TokenType::get(op->getContext(), type),
          attributes);
      op->replaceAllUsesWith(
          WaitOp::create(builder, type, start->getResult(0)));
      op->erase();
    });
  }
};

} // namespace
} // namespace dsx
