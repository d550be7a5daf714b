// Splits weights by their features. Seeds go from the surest to the least sure:
// heads, the vocabulary of the loss, pairs of matmuls, last layers,
// embeddings. What is left between them is split by sequence.

#include "passes/Passes.h"
#include "passes/Remarks.h"
#include "passes/sharding/MeshPartition.h"
#include "passes/sharding/Partition.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_TENSORPARALLEL
#include "passes/Passes.h.inc"

namespace {

/// Whether `op` is a matmul whose second operand is a weight.
bool isLayer(Operation *op) {
  return isa<MatmulOp, GroupedMatmulOp>(op) && findWeight(op->getOperand(1));
}

class Seeding {
public:
  Seeding(FuncOp step, MeshAxis axis, Propagation &plan)
      : step(step), axis(axis), plan(plan) {}

  void run() {
    for (AttentionOp attention : step.getOps<AttentionOp>())
      splitHeads(attention);
    for (ScanOp scan : step.getOps<ScanOp>())
      splitHeads(scan);
    for (MatmulOp matmul : listScoreMatmuls(step, plan))
      splitHeads(matmul);
    // A number for each token, such as an entropy, is little beside the logits.
    plan.allowsSums = true;
    for (CrossEntropyOp loss : step.getOps<CrossEntropyOp>())
      attempt(loss, 0, 1, /*needsColumns=*/true);
    plan.allowsSums = false;
    // By their inputs, and then those that are left by their outputs.
    for (int64_t fromEnd : {2, 1})
      for (Operation &op : *step.getBody())
        if (isLayer(&op) && plan.isInForward(&op))
          attempt(&op, 1, typeOf(op.getOperand(1)).getRank() - fromEnd, true);
    // A table of a few kinds of token is not worth a collective.
    for (EmbeddingOp lookup : step.getOps<EmbeddingOp>())
      if (findWeight(lookup.getTable()) &&
          dependsOnBatch(lookup.getIndices()) &&
          shapeOf(lookup.getTable())[0].getConstant() >= 4 * axis.size)
        attempt(lookup, 0, 0, /*needsColumns=*/false);
  }

  /// The first attention that leaves a rank without heads.
  AttentionOp lopsided;

private:
  /// Tells tokens from positions.
  static bool dependsOnBatch(Value indices) {
    llvm::SetVector<Operation *> sources;
    sources.insert(indices.getDefiningOp());
    for (size_t next = 0; next < sources.size(); ++next) {
      if (auto input = dyn_cast<InputOp>(sources[next]);
          input && !input.getShared())
        return true;
      for (Value operand : sources[next]->getOperands())
        sources.insert(operand.getDefiningOp());
    }
    return false;
  }

  void attempt(Operation *op, size_t port, int64_t dim, bool needsColumns) {
    Size count = shapeOf(getPort(op, port))[dim];
    if (count.getConstant() < axis.size || plan.floats(op))
      return;
    plan.attempt(op, port, SplitAttr::make(axis, dim, {{count, 1}}),
                 [&](Operation *each, const OpSharding &sharding) {
                   return !needsColumns ||
                          (isLayer(each) && sharding.ports.back().split);
                 });
  }

  void splitHeads(AttentionOp attention) {
    Size heads = shapeOf(attention.getQuery())[1];
    Size groups = shapeOf(attention.getKey())[1];
    // These are tokens, each of which attends to something of its own.
    if (!heads.getConstant())
      return;
    if (groups == 1)
      groups = heads;
    SplitAttr split = SplitAttr::make(
        axis, 1, {{groups, divideExactly(heads, groups).value_or(1)}});
    std::optional<OpSharding> sharding = findOpSharding(attention, 0, split);
    if (!sharding || plan.shardings.contains(attention))
      return;
    if (!lopsided && split.getStretches(axis.size - 1).front().length == 0)
      lopsided = attention;
    plan.assign(attention, *sharding);
    plan.run();
  }

  /// A key that all heads share is made in pieces too, and gathered. It comes
  /// from one projection with the values, which could not be split otherwise.
  void splitHeads(ScanOp scan) {
    std::optional<OpSharding> sharding = findOpSharding(
        scan, 2, dsx::splitHeads(scan.getKey(), scan.getValue(), axis));
    if (!sharding || plan.shardings.contains(scan))
      return;
    plan.assign(scan, *sharding);
    if (!sharding->ports.front().split)
      for (Value shared : {scan.getQuery(), scan.getKey()})
        plan.seed(shared, SplitAttr::make(axis, 3, {{shapeOf(shared)[3], 1}}));
    plan.run();
  }

  /// Which heads share their keys is not known here, so the finest split that
  /// needs no collective is taken.
  void splitHeads(MatmulOp matmul) {
    auto flatten = matmul.getLhs().getDefiningOp<ReshapeOp>();
    if (!flatten || shapeOf(flatten.getInput()).size() != 4)
      return;
    int64_t heads = shapeOf(flatten.getInput())[1].getConstant().value_or(0);
    for (int64_t groups = heads; groups > 1; --groups)
      if (heads % groups == 0 &&
          plan.attempt(flatten, 0,
                       SplitAttr::make(axis, 1, {{groups, heads / groups}})))
        return;
  }

  FuncOp step;
  MeshAxis axis;
  Propagation &plan;
};

/// The ops that should stay on pending sums, because those are about to be
/// added to others and can then share a collective.
DenseSet<Operation *> findMerging(FuncOp step, const Propagation &plan) {
  DenseSet<Value> pending;
  auto isTerm = [&](Value value) {
    return pending.contains(value) && value.hasOneUse();
  };
  for (Operation &op : *step.getBody()) {
    auto sharding = plan.shardings.find(&op);
    for (OpResult result : op.getResults())
      if (sharding == plan.shardings.end()
              ? keepsTerms(&op, isTerm)
              : sharding->second.ofResult(result).partial)
        pending.insert(result);
  }
  DenseSet<Operation *> merging;
  for (Operation &op : llvm::reverse(*step.getBody())) {
    if (op.getNumResults() != 1 || !pending.contains(op.getResult(0)))
      continue;
    bool wanted = op.hasOneUse() && merging.contains(*op.user_begin());
    if (wanted || isa<AddOp>(op) || plan.shardings.contains(&op))
      merging.insert(&op);
  }
  return merging;
}

/// Norms and residuals would otherwise be repeated on every rank.
void splitTheRest(FuncOp step, MeshAxis axis, Propagation &plan) {
  Propagation rows(step, /*splitsWeights=*/false);
  // Experts that are split by features need all the rows.
  for (RouteOp route : step.getOps<RouteOp>()) {
    rows.barriers.insert(route);
    rows.barriers.insert_range(route->getUsers());
  }
  splitSequences(step, axis, /*ring=*/false, rows);
  DenseSet<Operation *> merging = findMerging(step, plan);
  for (auto &[op, sharding] : rows.shardings)
    if (sharding.spread == OpSharding::Spread::None && !merging.contains(op))
      plan.shardings.try_emplace(op, sharding);
  plan.barriers = rows.barriers;
}

struct TensorParallelPass : impl::TensorParallelBase<TensorParallelPass> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(splitStep(getOperation(), tensorAxis, ranks,
                         std::bind_front(&TensorParallelPass::split, this))))
      signalPassFailure();
  }

  LogicalResult split(FuncOp step, MeshAxis axis) {
    ModuleOp module = getOperation();
    Propagation plan(step, /*splitsWeights=*/true);
    seedPins(step, axis, plan);
    Seeding seeding(step, axis, plan);
    seeding.run();
    if (llvm::none_of(llvm::make_first_range(plan.shardings),
                      llvm::IsaPred<WeightOp, PinOp>) &&
        !hasFixedLayout(module))
      return emitError(UnknownLoc::get(&getContext()))
             << "tp=" << axis.size
             << " finds nothing to split: this model has no attention heads, "
                "embedding or linear layer that so many ranks could "
                "share. Drop tp; zero=3 shards any model";
    if (AttentionOp attention = seeding.lopsided)
      addRemark(module,
                "attention has too few key/value heads to give every rank "
                "along tp some: " +
                    describe(attention.getLoc()));
    splitTheRest(step, axis, plan);
    partitionOverMesh(step, axis, plan);
    return success();
  }
};

} // namespace
} // namespace dsx
