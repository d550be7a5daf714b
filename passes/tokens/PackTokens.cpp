// Attention's segments say which tokens are padding, and go on telling the rows
// apart once those lie end to end.

#include "passes/Passes.h"
#include "passes/Remarks.h"
#include "passes/analysis/Liveness.h"
#include "passes/simplify/Simplify.h"
#include "passes/tokens/TokenRegion.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_PACKTOKENS
#include "passes/Passes.h.inc"

namespace {

Value skipBroadcast(Value value) {
  auto broadcast = value.getDefiningOp<BroadcastOp>();
  return broadcast ? broadcast.getInput() : value;
}

/// The column of segments, `[b, 1, n, 1]`, that is 1 for the keys that any
/// query may see. It is null unless the tokens attend to their own row alone,
/// in such a way that one that is not padding sees itself.
Value findRealKeys(Operation *attention, ArrayRef<Size> counts) {
  auto forward = dyn_cast<AttentionOp>(attention);
  if (forward ? !forward.hasSegments()
              : !cast<AttentionGradOp>(attention).hasSegments())
    return nullptr;
  ValueRange masking = attention->getOperands().take_back(2);
  auto queries = masking[0].getDefiningOp<ConcatOp>();
  auto keys = masking[1].getDefiningOp<ConcatOp>();
  Shape column{product(counts.drop_back()), 1, counts.back(), 1};
  auto isColumn = [&](Value each) { return shapeOf(each).equals(column); };
  if (!queries || !keys || keys.getNumOperands() < 3 ||
      !llvm::all_of(queries.getInputs(), isColumn) ||
      !llvm::all_of(keys.getInputs(), isColumn) ||
      !llvm::equal(queries.getInputs().drop_back(),
                   keys.getInputs().drop_back()) ||
      matchConstant(queries.getInputs().back()) != 1.0)
    return nullptr;
  auto rows = skipBroadcast(keys.getInputs()[1]).getDefiningOp<IotaOp>();
  Value query = attention->getOperand(forward ? 0 : 3);
  return rows && rows.getDim() == 0 && shapeOf(rows)[0] == column[0] &&
                 shapeOf(query)[0] == column[0]
             ? keys.getInputs().back()
             : nullptr;
}

/// As `i1[n]`.
Value buildKept(Builder &builder, CrossEntropyOp loss, Value realKeys,
                bool averages) {
  ArrayRef<Size> column = shapeOf(realKeys);
  Value real = builder.map<EqOp>(realKeys, builder.integer(1));
  Value labelled = builder.reshape(buildIsLabelled(builder, loss), column);
  // Padding that has a label may be blind, and then needs all of its row.
  if (averages) {
    Value blind = builder.map<AndOp>(labelled, builder.map<NotOp>(real));
    Value count =
        builder.reduce("sum", builder.cast(blind, builder.getI64Type()), {2});
    labelled = builder.map<LtOp>(builder.integer(0), count);
  }
  return builder.reshape(builder.map<OrOp>(real, labelled), {product(column)});
}

/// Returns whether it has changed `step`.
bool pack(FuncOp step, CrossEntropyOp loss) {
  Shape counts = findTokenCounts(loss);
  Value realKeys;
  DenseSet<Value> learned;
  for (Operation &op : *step.getBody()) {
    if (isa<AttentionOp>(op) && !realKeys)
      realKeys = findRealKeys(&op, counts);
    if (isa<WeightOp, CotangentOp, AttentionOp>(op) ||
        llvm::any_of(op.getOperands(),
                     [&](Value operand) { return learned.contains(operand); }))
      learned.insert_range(op.getResults());
  }
  if (!realKeys)
    return false;
  TokenRegion region(
      loss, counts, [&](Value value) { return learned.contains(value); },
      [&](Operation *op) { return findRealKeys(op, counts) == realKeys; });
  auto attentions =
      llvm::filter_to_vector(region.getOps(), llvm::IsaPred<AttentionOp>);
  if (attentions.empty())
    return false;
  Builder builder(loss);
  if (loss->isBeforeInBlock(realKeys.getDefiningOp()))
    return false;
  Value kept =
      buildKept(builder, loss, realKeys, llvm::any_of(attentions, [](auto *op) {
                  return cast<AttentionOp>(op).getBlindAverages();
                }));
  Value indices = buildIndices(builder, kept);
  if (!hoistFromInputs(indices))
    return false;
  TokenRegion::Copy copy(region, indices);
  TokenRegion::Sums results;
  for (Operation *op : region.getOps()) {
    // Once it is packed, its shape no longer says how long a row is.
    if (isa<AttentionOp, AttentionGradOp>(op) && !op->getAttr("typical_keys"))
      op->setAttr(
          "typical_keys",
          SizeAttr::get(op->getContext(),
                        counts.back() * (op->getAttr("causal") ? 1 : 2)));
    builder.setInsertionPoint(op);
    copy.add(builder, op, results);
  }
  for (auto [result, whole] : results)
    result.replaceAllUsesWith(whole);
  return true;
}

struct PackTokensPass : impl::PackTokensBase<PackTokensPass> {
  void runOnOperation() override {
    auto step = getOperation().lookupSymbol<FuncOp>("step");
    if (!step || step.getOps<CrossEntropyOp>().empty())
      return;
    if (!pack(step, *step.getOps<CrossEntropyOp>().begin()))
      return eraseDeadOps(step);
    addRemark(getOperation(),
              "padding is left out, and the other tokens run as "
              "one packed row");
    simplifyModule(getOperation());
  }
};

} // namespace
} // namespace dsx
