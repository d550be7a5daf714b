// The cases are those in which the runtime leaves the flash kernels, or gives
// them more work than the model asked for.

#include "passes/Passes.h"
#include "passes/Remarks.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_REPORTATTENTION
#include "passes/Passes.h.inc"

namespace {

/// Empty if there is none.
StringRef findDetour(AttentionOp op, bool gpu) {
  if (Value mask = op.getMask(); mask && (gpu || shapeOf(mask)[2] != 1))
    return "attention has a dense mask or a bias, so it computes what is "
           "masked, "
           "and on a GPU runs in the memory-efficient kernels, not in flash";
  if (op.getSoftcap())
    return "PyTorch's kernels have no soft cap, so attention runs as matmuls "
           "and "
           "a softmax, on tiles of what is not masked";
  if (!gpu)
    return "";
  if (op.getQuery().getType().getElementBytes() != 2)
    return op.hasSegments() || op.hasWindow()
               ? "flash attention needs 16 bits, so the memory-efficient "
                 "kernels "
                 "run on tiles of what is not masked; use precision=\"bf16\""
               : "";
  if (shapeOf(op.getKey())[3] != shapeOf(op.getValue())[3])
    return "flash attention needs keys and values of one width, so the "
           "narrower "
           "are padded with zeros";
  return "";
}

struct ReportAttentionPass : impl::ReportAttentionBase<ReportAttentionPass> {
  using Base::Base;

  void runOnOperation() override {
    llvm::MapVector<StringRef, SmallVector<Location>> detours;
    getOperation().walk([&](AttentionOp op) {
      if (StringRef detour = findDetour(op, gpu); !detour.empty())
        detours[detour].push_back(op.getLoc());
    });
    for (const auto &[detour, places] : detours)
      addRemark(getOperation(), detour, places);
    markAllAnalysesPreserved();
  }
};

} // namespace
} // namespace dsx
