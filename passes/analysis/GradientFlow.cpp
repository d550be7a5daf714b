// Propagates gradients and their absence, and takes their sums apart.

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

/// Sweeps until nothing changes, since messages go both ways through the
/// stages.
Contents::Contents(ModuleOp module) {
  for (bool changed = true; std::exchange(changed, false);)
    module.walk([&](Operation *op) { changed |= visit(op); });
}

bool Contents::visit(Operation *op) {
  Content content =
      isa<UnpackOp, DequantizeOp>(op) ? Content::Activation : Content::Given;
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

bool isWeightGradient(Value value) {
  return !value.use_empty() &&
         llvm::all_of(value.getUses(), [](OpOperand &use) {
           Operation *op = use.getOwner();
           if (isa<GradientOp, PackOp, AccumulateLocalOp>(op))
             return true;
           // Under fp16 a scalar takes the loss scale out.
           bool scales =
               isa<MulOp, DivOp>(op) && shapeOf(op->getOperand(1)).empty();
           bool adds = isa<MatmulOp, EmbeddingGradOp>(op) &&
                       use.getOperandNumber() == 2;
           return (scales || adds || op->hasTrait<trait::View>() ||
                   isa<CastOp, AddOp, ConcatOp>(op)) &&
                  isWeightGradient(op->getResult(0));
         });
}

/// Finds all the terms first, since undoing an addition changes who uses what.
SmallVector<SumTerm> takeTerms(OpOperand &use) {
  SmallVector<SumTerm> terms;
  SmallVector<Operation *> sums;
  SmallVector<Value> pending{use.get()};
  while (!pending.empty()) {
    Value value = pending.pop_back_val();
    Operation *op = value.getDefiningOp();
    // These take what they add to as an optional third operand.
    bool accumulates = isa<MatmulOp, EmbeddingGradOp>(op);
    ValueRange parts = op->getOperands().drop_front(accumulates ? 2 : 0);
    bool isSum = value.hasOneUse() && (accumulates || isa<AddOp>(op)) &&
                 !parts.empty() && llvm::all_of(parts, [&](Value part) {
                   return shapeOf(part) == shapeOf(value);
                 });
    if (isSum) {
      sums.push_back(op);
      llvm::append_range(pending, parts);
    }
    if (!isSum || accumulates)
      terms.push_back({value, value.hasOneUse()});
  }

  use.set(terms.front().value);
  for (Operation *op : sums) {
    if (isa<AddOp>(op))
      op->erase();
    else
      op->eraseOperand(2);
  }
  llvm::sort(terms, [](const SumTerm &lhs, const SumTerm &rhs) {
    return lhs.value.getDefiningOp()->isBeforeInBlock(
        rhs.value.getDefiningOp());
  });
  return terms;
}

} // namespace dsx
