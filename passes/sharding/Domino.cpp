// Partitions the step once more, by batch, with both halves on the same rank.
// Their collectives are then independent of each other's computation.

#include "passes/Passes.h"
#include "passes/Remarks.h"
#include "passes/analysis/Costs.h"
#include "passes/sharding/MeshPartition.h"
#include "passes/sharding/Partition.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_DOMINO
#include "passes/Passes.h.inc"

namespace {

class Halving final : public Partition {
public:
  Halving(FuncOp function, const Propagation &plan)
      : Partition(function, plan, {Size(0), Size(1)}) {}

private:
  Parts convert(const Parts &parts, TensorSharding from,
                TensorSharding to) override {
    Value whole = join(parts, from);
    if (to.partial)
      return {whole, builder.constant(0, typeOf(whole))};
    if (!to.split)
      return {whole};
    return {cutPiece(builder, whole, to.split, 0),
            cutPiece(builder, whole, to.split, 1)};
  }

  Value join(const Parts &parts, TensorSharding from) {
    if (from.isWhole())
      return parts.front();
    if (from.partial)
      return builder.map<AddOp>(parts[0], parts[1]);
    if (from.split.isPlain())
      return builder.concat(parts, from.split.getDim());
    Value first = padPiece(builder, parts[0], from.split, 0);
    Value second = padPiece(builder, parts[1], from.split, 1);
    return elementOf(first).isInteger(1) ? builder.map<OrOp>(first, second)
                                         : builder.map<AddOp>(first, second);
  }
};

/// The halves of a gradient are added up where its dsx.gradient stands. At the
/// end of the step, all of them would wait in memory, and none could be sent.
void hoistGradients(FuncOp step) {
  DenseSet<Operation *> later;
  for (Operation &op :
       llvm::make_range(findBackward(step), step.getBody()->end()))
    later.insert(&op);
  for (GradientOp gradient : llvm::to_vector(step.getOps<GradientOp>())) {
    // The views that lead to it stand beside it.
    SmallVector<Operation *> chain{gradient};
    Operation *source = gradient.getValue().getDefiningOp();
    for (; source->hasTrait<trait::View>() && source->hasOneUse();
         source = source->getOperand(0).getDefiningOp())
      chain.push_back(source);
    if (!later.contains(source))
      continue;
    gradient->setLoc(source->getLoc());
    for (Operation *op : chain)
      op->moveAfter(source);
  }
}

/// Returns whether there was a batch to halve.
bool halve(FuncOp step, ArrayRef<int64_t> hints) {
  hoistGradients(step);
  Propagation plan(step, /*splitsWeights=*/false);
  for (ReshardOp move : step.getOps<ReshardOp>()) {
    ArrayRef<Size> shape = shapeOf(move);
    if (move.getAxis() != tensorAxis || !plan.isInForward(move) ||
        plan.shardings.contains(move) || shape.size() < 2)
      continue;
    SplitAttr split = move.getToAttr() ? move.getToAttr() : move.getFromAttr();
    Size batch = split && split.getDim() == 0 ? split.getRepeats() : shape[0];
    int64_t typical = batch.evaluate([&](int64_t symbol) {
      return symbol < std::ssize(hints) ? hints[symbol] : 2;
    });
    std::optional<Size> each = divideExactly(shape[0], batch);
    if (typical < 2 || !each)
      continue;
    plan.seed(move,
              SplitAttr::make({move.getAxisAttr(), 2}, 0, {{batch, *each}}));
    plan.run();
  }
  if (plan.shardings.empty())
    return false;
  Halving(step, plan).run();
  return true;
}

/// Halves hide the time that data travels for, but not that of starting it.
int64_t estimateTime(FuncOp step, const CostModel &costs, bool halved) {
  int64_t computing = 0, travelling = 0;
  for (Operation &op : *step.getBody()) {
    computing += costs.getTime(&op);
    if (!op.hasTrait<trait::Moves>())
      continue;
    computing += costs.getSendOverhead();
    // An all-gather or a reduce-scatter moves all pieces but the rank's own.
    auto [piece, whole] = std::minmax({costs.getSendTime(op.getOperand(0)),
                                       costs.getSendTime(op.getResult(0))});
    travelling += std::max(whole - piece, piece - costs.getSendOverhead());
  }
  return halved ? std::max(computing, travelling) : computing + travelling;
}

struct DominoPass : impl::DominoBase<DominoPass> {
  using Base::Base;

  void runOnOperation() override {
    // A smaller gain is within the error of the estimates.
    constexpr double mostShare = 0.97;
    auto step = getOperation().lookupSymbol<FuncOp>("step");
    // Experts' matmuls would shrink to half of what is little already.
    if (!step || !step.getOps<RouteOp>().empty() ||
        !getMesh(step).getAxisSize(StringAttr::get(&getContext(), tensorAxis)))
      return;
    auto typical = llvm::to_vector(hints);
    CostModel costs(rates, typical);
    auto halved = cast<FuncOp>(OpBuilder(step).clone(*step));
    bool pays =
        halve(halved, typical) &&
        static_cast<double>(estimateTime(halved, costs, true)) <
            mostShare * static_cast<double>(estimateTime(step, costs, false));
    (pays ? step : halved).erase();
    if (pays)
      addRemark(getOperation(), "the batch runs in two halves, each computing "
                                "while the other communicates");
  }
};

} // namespace
} // namespace dsx
