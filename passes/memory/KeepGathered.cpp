// Gathers a resident bucket only when its weights have changed.

#include "dialect/Builder.h"
#include "passes/Passes.h"
#include "passes/analysis/Liveness.h"
#include "passes/analysis/WeightGathers.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_KEEPGATHERED
#include "passes/Passes.h.inc"

namespace {

/// `fresh` collects the buckets that the forward refreshes. A custom backward
/// may need others, which it then refreshes itself.
void useResident(FuncOp function, SymbolTable &symbols,
                 DenseSet<StringRef> &fresh) {
  if (function.getKind() == "forward")
    fresh.clear();
  for (WaitOp wait : llvm::to_vector(function.getOps<WaitOp>())) {
    auto gather = wait.getToken().getDefiningOp<AllGatherOp>();
    ReadOp read = findGatheredRead(gather);
    if (!read || !symbols.lookup<BucketOp>(read.getTarget()).getResident())
      continue;
    Builder builder(gather);
    if (function.getKind() == "forward")
      fresh.insert(read.getTarget());
    if (function.getKind() == "backward" && fresh.contains(read.getTarget()))
      wait->replaceAllUsesWith(
          ReadOp::create(builder, wait.getType(), read.getTarget()));
    else
      gather->replaceAllUsesWith(
          RefreshOp::create(builder, gather.getType(), read.getTarget(),
                            gather.getAxis(), /*codec=*/nullptr));
  }
  eraseDeadOps(function);
}

struct KeepGatheredPass : impl::KeepGatheredBase<KeepGatheredPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    SymbolTable symbols(module);
    DenseSet<StringRef> fresh;
    for (FuncOp function : module.getOps<FuncOp>())
      useResident(function, symbols, fresh);
  }
};

} // namespace
} // namespace dsx
