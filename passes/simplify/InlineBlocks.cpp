// Replaces the calls of shared blocks with their bodies.

#include "dialect/Builder.h"
#include "passes/Passes.h"
#include "passes/analysis/GradientFlow.h"
#include "passes/memory/Checkpoints.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_INLINEBLOCKS
#include "passes/Passes.h.inc"

namespace {

/// Puts `path` before the module path in a block's location.
Location relocate(Location location, StringRef path) {
  MLIRContext *context = location.getContext();
  auto named = dyn_cast<NameLoc>(location);
  if (!named)
    return NameLoc::get(StringAttr::get(context, path), location);
  StringRef inner = named.getName();
  if (inner == "grad")
    return NameLoc::get(named.getName(), relocate(named.getChildLoc(), path));
  return NameLoc::get(
      StringAttr::get(context, path + (inner.empty() ? "" : ".") + inner),
      named.getChildLoc());
}

/// Inlines the calls of one entry.
class Inliner {
public:
  Inliner(FuncOp entry, SymbolTable &symbols)
      : entry(entry), symbols(symbols) {}

  void run() {
    SmallVector<Operation *> calls;
    for (Operation &op : llvm::make_early_inc_range(*entry.getBody())) {
      if (auto call = dyn_cast<CallOp>(op))
        inlineForward(call);
      else if (auto grad = dyn_cast<CallGradOp>(op))
        inlineBackward(grad);
      else
        renumber(&op, nullptr);
      if (isa<CallOp, CallGradOp>(op))
        calls.push_back(&op);
    }
    for (Operation *call : llvm::reverse(calls))
      call->erase();
    dropAbsentGradients(entry, std::move(absent));
  }

private:
  FuncOp getBlock(CallOp call) {
    return symbols.lookup<FuncOp>(call.getTarget());
  }

  /// A checkpoint around a call covers all of its block.
  void renumber(Operation *op, Operation *instance) {
    Attribute outer = instance ? findCheckpoint(instance->getLoc()) : nullptr;
    if (Attribute region = outer ? outer : findCheckpoint(op->getLoc())) {
      auto entry = checkpoints
                       .try_emplace({outer ? nullptr : instance, region},
                                    checkpoints.size())
                       .first;
      op->setLoc(withCheckpoint(op->getLoc(), entry->second));
    }
    auto stream = op->getAttrOfType<IntegerAttr>("stream");
    if (!stream)
      return;
    auto entry = streams.try_emplace({instance, stream}, streams.size()).first;
    op->setAttr("stream", IntegerAttr::get(stream.getType(), entry->second));
  }

  /// Copies an op of the block's body, before `position`.
  void copy(Operation &op, CallOp call, Operation *position) {
    IRMapping &mapping = mappings[call];
    if (auto input = dyn_cast<InputOp>(op)) {
      mapping.map(input.getResult(), call.getInputs()[input.getIndex()]);
      return;
    }
    Operation *clone = OpBuilder(position).clone(op, mapping);
    clone->setLoc(relocate(op.getLoc(), call.getPath()));
    renumber(clone, call);
  }

  Value makeAbsent(Operation *position, Value like) {
    Value placeholder = Builder(position).constant(0, typeOf(like));
    absent.insert(placeholder);
    return placeholder;
  }

  void inlineForward(CallOp call) {
    FuncOp block = getBlock(call);
    for (Operation &op :
         llvm::make_range(block.getBody()->begin(), findBackward(block))) {
      auto output = dyn_cast<OutputOp>(op);
      if (!output)
        copy(op, call, call);
      else if (output.getIndex() < call.getOutputs().size())
        call.getOutputs()[output.getIndex()].replaceAllUsesWith(
            mappings[call].lookup(output.getValue()));
    }
  }

  void inlineBackward(CallGradOp grad) {
    auto call = grad.getCall().getDefiningOp<CallOp>();
    FuncOp block = getBlock(call);
    DenseMap<uint64_t, Value> cotangents, gradients;
    for (auto [index, value] :
         llvm::zip(grad.getOutputs(), grad.getCotangents()))
      cotangents[index] = value;
    for (Operation &op :
         llvm::make_range(findBackward(block), block.getBody()->end())) {
      if (auto cotangent = dyn_cast<CotangentOp>(op)) {
        Value given = cotangents.lookup(cotangent.getIndex());
        mappings[call].map(cotangent.getResult(),
                           given ? given : makeAbsent(grad, cotangent));
      } else if (auto result = dyn_cast<InputGradOp>(op)) {
        gradients[result.getIndex()] = mappings[call].lookup(result.getValue());
      } else {
        copy(op, call, grad);
      }
    }
    for (auto [index, result] :
         llvm::zip(grad.getInputs(), grad.getResults())) {
      Value found = gradients.lookup(index);
      result.replaceAllUsesWith(found ? found : makeAbsent(grad, result));
    }
  }

  FuncOp entry;
  SymbolTable &symbols;
  DenseMap<Operation *, IRMapping> mappings;
  /// The new number for each stream and checkpoint of each instance.
  DenseMap<std::pair<Operation *, Attribute>, int64_t> streams, checkpoints;
  DenseSet<Value> absent;
};

struct InlineBlocksPass : impl::InlineBlocksBase<InlineBlocksPass> {
  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    auto functions = llvm::to_vector(getOperation().getOps<FuncOp>());
    for (FuncOp function : functions)
      if (!function.isPrivate())
        Inliner(function, symbols).run();
    for (FuncOp function : functions)
      if (function.isPrivate())
        function.erase();
  }
};

} // namespace
} // namespace dsx
