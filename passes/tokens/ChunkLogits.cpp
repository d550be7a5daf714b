// The number of chunks is fixed, and their sizes follow the count of labels, so
// a new length needs no compile.

#include "passes/Passes.h"
#include "passes/analysis/Liveness.h"
#include "passes/memory/MemoryPlan.h"
#include "passes/tokens/DeferredLogits.h"
#include "passes/tokens/TokenRegion.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_CHUNKLOGITS
#include "passes/Passes.h.inc"

namespace {

/// More chunks are for a tight memory plan, and lengthen the compile.
constexpr int64_t usualChunks = 8, mostChunks = 32;
constexpr int64_t fewestLogits = 1 << 24, savedLogits = 3 * fewestLogits;
/// The logits of fewer classes take little beside a layer's activations.
constexpr int64_t fewestClasses = 2048;

struct Chunking {
  /// The rows that a chunk has room for in any case.
  int64_t rows;
  int64_t chunks;
  /// The backward computes the logits of the later ones again.
  size_t saved = 1;
};

class Chunker {
public:
  Chunker(CrossEntropyOp loss, int64_t classes)
      : loss(loss), step(loss->getParentOfType<FuncOp>()), classes(classes),
        elements(loss.getLogits().getType().getNumElements()) {}

  /// Otherwise the hidden states could not be told from the logits.
  bool widens() {
    return llvm::none_of(step.getOps<MatmulOp>(), [&](MatmulOp op) {
      return isWide(op.getLhs()) && isWide(op);
    });
  }

  /// Returns whether it has left the logits to no output.
  bool deferOutputs(bool may) {
    auto outputs =
        llvm::filter_to_vector(step.getOps<OutputOp>(), [&](OutputOp output) {
          return isWide(output.getValue());
        });
    if (outputs.empty())
      return true;
    return may && outputs.size() == 1 &&
           deferOutput(outputs[0], [&](Value value) { return isWide(value); });
  }

  /// Adds the ops that it has replaced to `gone`.
  void run(bool skips, Chunking chunking, DenseSet<Operation *> &gone) {
    eraseDeadOps(step);
    Block::iterator border = findBackward(step);
    DenseSet<Value> between = findBetween(step.getBody()->begin(), border);
    between.insert_range(findBetween(border, step.getBody()->end()));
    TokenRegion region(
        loss, findTokenCounts(loss),
        [&](Value value) { return isWide(value) || between.contains(value); },
        [](Operation *) { return false; });
    SmallVector<Operation *> forward, backward;
    for (Operation *op : region.getOps())
      (border == step.getBody()->end() || op->isBeforeInBlock(&*border)
           ? forward
           : backward)
          .push_back(op);
    if (llvm::none_of(forward, llvm::IsaPred<MatmulOp>) ||
        !keepsWideValues(region) || region.readsOwnSum() ||
        !gather(region, forward) || !gather(region, backward))
      return;
    Builder builder(forward.front());
    SmallVector<Value> chunks = cutIndices(builder, skips, chunking);
    std::vector<TokenRegion::Copy> copies;
    for (Value indices : chunks)
      emit(builder, copies.emplace_back(region, indices), forward);
    if (!backward.empty()) {
      saveUnusedWeights(forward, backward);
      builder.setInsertionPoint(backward.front());
      for (auto [number, indices] : llvm::enumerate(chunks)) {
        TokenRegion::Copy again = copies[number];
        if (number >= chunking.saved)
          recompute(builder, again, forward);
        emit(builder, again, backward);
      }
    }
    for (auto [result, whole] : sums)
      result.replaceAllUsesWith(whole);
    gone.insert_range(region.getOps());
    eraseDeadOps(step);
  }

private:
  bool isWide(Value value) const {
    auto type = dyn_cast<TensorType>(value.getType());
    return type && type.getNumElements() == elements &&
           isa<FloatType>(type.getElementType()) &&
           llvm::is_contained(type.getShape(), classes) && !isOfWeights(value);
  }

  /// What these ops make of wide values in order to make further ones, such as
  /// the log-sum-exp for an entropy.
  DenseSet<Value> findBetween(Block::iterator begin,
                              Block::iterator end) const {
    DenseSet<Value> after, between;
    for (Operation &op : llvm::make_range(begin, end))
      if (llvm::any_of(op.getOperands(), [&](Value operand) {
            return isWide(operand) || after.contains(operand);
          }))
        after.insert_range(op.getResults());
    for (Operation &op : llvm::reverse(llvm::make_range(begin, end)))
      if (llvm::any_of(op.getResults(), [&](Value result) {
            return isWide(result) || between.contains(result);
          }))
        for (Value operand : op.getOperands())
          if (after.contains(operand))
            between.insert(operand);
    return between;
  }

  /// An unpack is a view too, of a gather that says nothing of weights.
  static bool isOfWeights(Value value) {
    Operation *op = value.getDefiningOp();
    return isa<WeightOp, UnpackOp, DequantizeOp>(op) ||
           ((op->hasTrait<trait::View>() || isa<CastOp>(op)) &&
            isOfWeights(op->getOperand(0)));
  }

  bool keepsWideValues(const TokenRegion &region) const {
    auto escapes = [&](Value value) {
      return isWide(value) && region.crosses(value);
    };
    return llvm::none_of(region.getOps(), [&](Operation *op) {
      return llvm::any_of(op->getOperands(), escapes) ||
             llvm::any_of(op->getResults(), escapes);
    });
  }

  /// Puts `ops` next to each other, and what needs their results after them.
  /// Returns false if one of them needs that in turn.
  static bool gather(const TokenRegion &region, ArrayRef<Operation *> ops) {
    if (ops.empty())
      return true;
    DenseSet<Operation *> dependent, followers;
    SmallVector<Operation *> earlier;
    for (Operation &op :
         llvm::make_range(ops.front()->getIterator(),
                          std::next(ops.back()->getIterator()))) {
      bool isOwn = region.contains(&op);
      if (isOwn && followers.contains(&op))
        return false;
      if (!isOwn && !dependent.contains(&op)) {
        earlier.push_back(&op);
        continue;
      }
      dependent.insert_range(op.getUsers());
      if (!isOwn)
        followers.insert_range(op.getUsers());
    }
    for (Operation *op : earlier)
      op->moveBefore(ops.front());
    return true;
  }

  SmallVector<Value> cutIndices(Builder &builder, bool skips,
                                Chunking chunking) {
    Size all = shapeOf(loss.getTargets())[0];
    Value indices = builder.iota({all}, 0);
    if (skips) {
      indices = buildIndices(builder, buildIsLabelled(builder, loss));
      // The host waits for the count, and least of all before any other work.
      hoistFromInputs(indices);
    }
    using Kind = Size::Kind;
    Size count = shapeOf(indices)[0];
    int64_t least = chunking.rows, most = chunking.chunks;
    Size rows = Size::apply(Kind::Max, ceilDiv(count, most), least);
    int64_t chunks = std::clamp<int64_t>(
        llvm::divideCeilSigned(all.getConstant().value_or(least * most), least),
        1, most);
    SmallVector<Value> cut;
    for (int64_t number = 0; number < chunks; ++number) {
      Size rest = Size::apply(Kind::Max, count - rows * number, 0);
      cut.push_back(builder.slice(indices, 0,
                                  Size::apply(Kind::Min, rows * number, count),
                                  Size::apply(Kind::Min, rows, rest)));
    }
    return cut;
  }

  void emit(Builder &builder, TokenRegion::Copy &copy,
            ArrayRef<Operation *> ops) {
    for (Operation *op : ops)
      copy.add(builder, op, sums);
  }

  /// What the loss itself gives is small, and saved.
  void recompute(Builder &builder, TokenRegion::Copy &copy,
                 ArrayRef<Operation *> forward) {
    for (Operation *op : forward) {
      if (!isWide(op->getResult(0)))
        continue;
      copy.add(builder, op);
      Operation *again = &*std::prev(builder.getInsertionPoint());
      for (OpOperand &operand : again->getOpOperands())
        operand.set(savedWeights.lookup_or(operand.get(), operand.get()));
      if (isa<MatmulOp>(again))
        again->setLoc(
            NameLoc::get(builder.getStringAttr(recomputedName), op->getLoc()));
    }
  }

  /// The backward must gather the same weights as one that recomputes nothing,
  /// which another rank may be running. So it gets a copy of a bias.
  void saveUnusedWeights(ArrayRef<Operation *> forward,
                         ArrayRef<Operation *> backward) {
    DenseSet<Value> used;
    for (Operation *op : backward)
      used.insert_range(llvm::map_range(op->getOperands(), skipViews));
    Builder builder(forward.front());
    for (Operation *op : forward)
      for (Value operand : op->getOperands())
        if (isOfWeights(operand) && !used.contains(skipViews(operand)) &&
            !shapeOf(operand).empty())
          savedWeights.try_emplace(operand, builder.concat(operand, 0));
  }

  CrossEntropyOp loss;
  FuncOp step;
  int64_t classes;
  Size elements;
  TokenRegion::Sums sums;
  DenseMap<Value, Value> savedWeights;
};

struct ChunkLogitsPass : impl::ChunkLogitsBase<ChunkLogitsPass> {
  using Base::Base;

  Chunking choose(int64_t tokens, int64_t classes) const {
    if (rows > 0)
      return {rows, std::clamp(tokens / rows, usualChunks, mostChunks)};
    int64_t least = std::max(MemoryPlan::fastRows, fewestLogits / classes);
    int64_t saved = std::max<int64_t>(savedLogits / (least * classes), 1);
    return {least, usualChunks, static_cast<size_t>(saved)};
  }

  void runOnOperation() override {
    auto sizes = llvm::to_vector(hints);
    for (FuncOp step : llvm::to_vector(getOperation().getOps<FuncOp>())) {
      if (step.getKind() != "step")
        continue;
      DenseSet<Operation *> gone;
      for (auto loss : llvm::to_vector(step.getOps<CrossEntropyOp>())) {
        if (gone.contains(loss))
          continue;
        int64_t classes =
            shapeOf(loss.getLogits())[1].getConstant().value_or(0);
        Chunker chunker(loss, classes);
        if (classes < fewestClasses || !chunker.widens() ||
            !chunker.deferOutputs(defers))
          continue;
        chunker.run(
            skips,
            choose(estimate(shapeOf(loss.getLogits())[0], sizes), classes),
            gone);
      }
    }
  }
};

} // namespace
} // namespace dsx
