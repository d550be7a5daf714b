// Decides which messages are compressed, and how.

#include "passes/Passes.h"
#include "passes/Remarks.h"
#include "passes/analysis/GradientFlow.h"
#include "passes/analysis/WeightGathers.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_CHOOSECODECS
#include "passes/Passes.h.inc"

namespace {

/// Shorter rows are statistics, such as those of a loss, and gain nothing.
constexpr int64_t shortestRow = 8;

void compressActivations(ModuleOp module) {
  Contents contents(module);
  SmallVector<Location> unfit;
  auto chooseFor = [&](Operation *op) -> StringAttr {
    Content content = contents.of(op->getOperand(0));
    ArrayRef<Size> shape = shapeOf(op->getOperand(0));
    // Masks and tables of positions have to arrive as they are.
    if (content == Content::Given || shape.empty() ||
        shape.back().getConstant().value_or(shortestRow) < shortestRow)
      return nullptr;
    auto cutsRows = [&](StringRef name) {
      auto split = op->getAttrOfType<SplitAttr>(name);
      return split && split.getDim() + 1 == std::ssize(shape);
    };
    if (!shape.back().getConstant() || cutsRows("from") || cutsRows("to")) {
      unfit.push_back(op->getLoc());
      return nullptr;
    }
    return StringAttr::get(op->getContext(),
                           content == Content::Gradient ? "e5m2" : "e4m3");
  };
  DenseMap<uint64_t, StringAttr> messages;
  module.walk([&](Operation *op) {
    if (auto send = dyn_cast<SendOp>(op))
      messages[send.getIndex()] = chooseFor(op);
    else if (op->hasAttr("activation") && !isa<ReplicateOp>(op))
      if (StringAttr codec = chooseFor(op))
        op->setAttr("codec", codec);
  });
  module.walk([&](Operation *op) {
    if (isa<SendOp, ReceiveOp>(op))
      if (StringAttr codec =
              messages.lookup(op->getAttrOfType<IntegerAttr>("index").getInt()))
        op->setAttr("codec", codec);
  });
  addRemark(
      module,
      "a tensor whose last dimension varies or is split travels without fp8",
      unfit);
}

/// Whether the op gathers frozen f64s, as the scales of quantized weights are.
bool gathersScales(Operation *op, SymbolTable &symbols) {
  ReadOp read = findGatheredRead(op);
  auto bucket = symbols.lookup<BucketOp>(
      read ? read.getTarget() : cast<RefreshOp>(op).getTarget());
  return bucket.getType().getElementType().isF64() &&
         !bucket.isTrained(symbols);
}

struct ChooseCodecsPass : impl::ChooseCodecsBase<ChooseCodecsPass> {
  using Base::Base;

  void runOnOperation() override {
    StringRef forWeights = weights, forGradients = gradients;
    if (fp8) {
      compressActivations(getOperation());
      forWeights = forWeights.empty() ? "e4m3" : forWeights;
      forGradients = forGradients.empty() ? "e5m2" : forGradients;
    }
    SymbolTable symbols(getOperation());
    getOperation().walk([&](Operation *op) {
      StringRef codec;
      if (isa<RefreshOp>(op) || findGatheredRead(op))
        codec = gathersScales(op, symbols) ? "" : forWeights;
      else if (isa<AllReduceOp, ReduceScatterOp>(op) && findCarriedBucket(op))
        codec = forGradients;
      if (!codec.empty() &&
          isa<FloatType>(cast<TokenType>(op->getResult(0).getType())
                             .getPayload()
                             .getElementType()))
        op->setAttr("codec", StringAttr::get(&getContext(), codec));
    });
  }
};

} // namespace
} // namespace dsx
