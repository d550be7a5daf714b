// Propagates the absence of gradients.

#include "passes/analysis/GradientFlow.h"

#include "dialect/Builder.h"
#include "passes/analysis/Liveness.h"

using namespace mlir;

namespace dsx {
namespace {

/// A bucket's members that get no gradient are left out rather than zeroed, so
/// that their `.grad` stays None.
void dropMembers(PackOp pack, const DenseSet<Value> &absent) {
  SmallVector<Value> inputs;
  SmallVector<Attribute> members;
  for (auto [input, member] : llvm::zip(pack.getInputs(), pack.getMembers())) {
    if (absent.contains(input))
      continue;
    inputs.push_back(input);
    members.push_back(member);
  }
  pack->setOperands(inputs);
  pack.setMembersAttr(ArrayAttr::get(pack.getContext(), members));
}

} // namespace

void dropAbsentGradients(FuncOp function, DenseSet<Value> absent) {
  DenseSet<Value> flowing;
  SmallVector<Operation *> dropped;
  auto isAbsent = [&](Value value) { return absent.contains(value); };
  for (Operation &op : *function.getBody()) {
    bool flows = bringsGradient(op) ||
                 llvm::any_of(op.getOperands(), [&](Value operand) {
                   return flowing.contains(operand);
                 });
    if (llvm::any_of(op.getResults(), isAbsent) ||
        (!flows && llvm::any_of(op.getOperands(), isAbsent))) {
      absent.insert_range(op.getResults());
      dropped.push_back(&op);
      continue;
    }
    if (flows)
      flowing.insert_range(op.getResults());
    if (auto pack = dyn_cast<PackOp>(op))
      dropMembers(pack, absent);
    for (OpOperand &operand : op.getOpOperands())
      if (isAbsent(operand.get()))
        operand.set(Builder(&op).constant(0, typeOf(operand.get())));
  }
  for (Operation *op : llvm::reverse(dropped))
    op->erase();
  eraseDeadOps(function);
}

} // namespace dsx
