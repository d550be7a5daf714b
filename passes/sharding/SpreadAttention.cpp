// Lets each rank's queries see all ranks' keys: in a ring, or as in Ulysses by
// trading a piece of the sequence for all of it in some heads.

#include "passes/Passes.h"
#include "passes/analysis/Liveness.h"
#include "passes/sharding/Pieces.h"
#include "passes/sharding/RingAttention.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_SPREADATTENTION
#include "passes/Passes.h.inc"

namespace {

/// How often to repeat each key head, so that there are enough groups to share
/// the heads out as evenly as they can be.
int64_t chooseCopies(Size groups, Size each, int64_t ranks) {
  auto fix = [](Size size) { return size.evaluate([](int64_t) { return 1; }); };
  int64_t heads = each.getConstant().value_or(1), best = 1;
  auto getLoad = [&](int64_t copies) {
    return llvm::divideCeilSigned(fix(groups) * copies, ranks) *
           (heads / copies);
  };
  for (int64_t copies = 2; copies <= heads; ++copies)
    if (heads % copies == 0 && getLoad(copies) < getLoad(best))
      best = copies;
  return best;
}

template <typename Op>
class Ulysses {
public:
  /// `inner` has the outputs of attention as they were before their way back.
  Ulysses(Op op, DenseMap<Value, Value> &inner)
      : op(op), builder(op), inner(inner),
        queries(cast<SplitAttr>(op.getSpreadAttr()[0])),
        keys(cast<SplitAttr>(op.getSpreadAttr()[1])),
        groups(shapeOf(op.getKey())[1]),
        each(divideExactly(shapeOf(op.getQuery())[1], groups).value_or(1)),
        copies(chooseCopies(groups, each, keys.getRanks())),
        heads(SplitAttr::make(
            keys.getMeshAxis(), 1,
            {{groups * copies, divideExactly(each, copies).value_or(1)}})),
        keyHeads(
            SplitAttr::make(keys.getMeshAxis(), 1, {{groups * copies, 1}})) {}

  SmallVector<Value> build() {
    Size place = heads.getOwnPlace();
    size_t key = op.getKeyMutable().getOperandNumber();
    SmallVector<Value> operands;
    for (Value operand : op->getOperands().take_front(key))
      operands.push_back(inner.contains(operand)
                             ? inner[operand]
                             : trade(operand, queries, heads));
    for (Value operand : {op.getKey(), op.getValue()})
      operands.push_back(trade(repeat(operand), keys, keyHeads));
    Value mask = op.getMask();
    bool maskHasHeads = mask && shapeOf(mask)[1] == shapeOf(op.getQuery())[1];
    if (mask)
      operands.push_back(maskHasHeads ? cutPiece(builder, mask, heads, place)
                                      : mask);

    auto local = cast<Op>(cloneWith(builder, op, operands, {}));
    local.removeSpreadAttr();
    shiftOrigin(local, 1, heads.getStretches(place).front().start);
    SmallVector<Value> results;
    for (auto [index, result] : llvm::enumerate(local->getResults())) {
      if (isa<AttentionOp>(op.getOperation())) {
        result.setType(typeOf(result).withShape(
            heads.getPiece(queries.getWhole(shapeOf(result)), place)));
        results.push_back(trade(result, heads, queries));
        inner[results.back()] = result;
        continue;
      }
      result.setType(
          typeOf(result).withShape(shapeOf(operands[key - 1 + index])));
      if (index == 0)
        results.push_back(trade(result, heads, queries));
      else if (index < 3)
        results.push_back(addCopies(trade(result, keyHeads, keys)));
      else
        results.push_back(maskHasHeads ? padPiece(builder, result, heads, place)
                                       : result);
    }
    return results;
  }

private:
  Value trade(Value tensor, SplitAttr from, SplitAttr to) {
    return reshard(builder, tensor, from.getAxis(), {from}, {to});
  }

  Value repeat(Value tensor) {
    ArrayRef<Size> s = shapeOf(tensor);
    Value once = builder.reshape(tensor, {s[0], groups, 1, s[2], s[3]});
    return builder.reshape(
        builder.broadcast(once, {s[0], groups, copies, s[2], s[3]}),
        {s[0], groups * copies, s[2], s[3]});
  }

  Value addCopies(Value grad) {
    ArrayRef<Size> s = shapeOf(grad);
    Value apart = builder.reshape(grad, {s[0], groups, copies, s[2], s[3]});
    return builder.reshape(builder.reduce("sum", apart, {2}),
                           {s[0], groups, s[2], s[3]});
  }

  Op op;
  Builder builder;
  DenseMap<Value, Value> &inner;
  SplitAttr queries, keys;
  Size groups, each;
  int64_t copies;
  SplitAttr heads, keyHeads;
};

struct SpreadAttentionPass : impl::SpreadAttentionBase<SpreadAttentionPass> {
  void runOnOperation() override {
    for (FuncOp function : getOperation().getOps<FuncOp>()) {
      DenseMap<Value, Value> inner;
      auto spread = [&](auto op) {
        if (!op.getSpreadAttr())
          return;
        op->replaceAllUsesWith(op.getRing() ? buildRing(op)
                                            : Ulysses(op, inner).build());
        op.erase();
      };
      llvm::for_each(llvm::to_vector(function.getOps<AttentionOp>()), spread);
      llvm::for_each(llvm::to_vector(function.getOps<AttentionGradOp>()),
                     spread);
      eraseDeadOps(function);
    }
  }
};

} // namespace
} // namespace dsx
