// Unrolls a region into its chunks. Their number is fixed, and their sizes
// follow the batch.

#include "passes/Passes.h"
#include "passes/analysis/Liveness.h"
#include "passes/memory/ChunkRegion.h"
#include "passes/sharding/Pieces.h"

#include <bit>

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_CHUNK
#include "passes/Passes.h.inc"

namespace {

/// These bound the size of the IR.
constexpr int64_t mostChunks = 32, mostChunksOfHeads = 4;

/// One chunk of a region.
class Chunk {
public:
  Chunk(Builder &builder, int64_t number) : builder(builder), number(number) {}

  /// `sums` has the terms of the chunks so far, of the results that are sums.
  void run(const ChunkRegion &region, DenseMap<Value, Value> &sums) {
    for (const auto &[op, sharding] : region.shardings) {
      builder.setLoc(op->getLoc());
      Operation *local = localize(op, sharding);
      for (auto [result, own] :
           llvm::zip(op->getResults(), local->getResults())) {
        made[result] = own;
        bool isLeft = llvm::any_of(result.getUsers(), [&](Operation *user) {
          return !region.shardings.contains(user);
        });
        if (!sharding.ofResult(result).partial || !isLeft)
          continue;
        Value &sum = sums[result];
        bool addsItself = sum && isa<MatmulOp>(local) &&
                          local->getNumOperands() == 2 && result.hasOneUse();
        if (addsItself)
          local->insertOperands(2, sum);
        sum = !sum || addsItself
                  ? Value(own)
                  : AddOp::create(builder, own.getType(), sum, own).getResult();
      }
    }
  }

  /// Its part of a result, with the repeats as a dimension.
  Value getUnfolded(Value value, SplitAttr split) const {
    return unfold(made.at(value), split, findStretch(split).length);
  }

private:
  /// The lengths add up to the whole, whatever the symbols are.
  Stretch findStretch(SplitAttr split) const {
    Segment segment = split.getSegments().front();
    auto findStart = [&](int64_t chunk) {
      if (chunk == 0 || chunk == split.getRanks())
        return chunk == 0 ? Size(0) : segment.count;
      return Size::apply(Size::Kind::FloorDiv, segment.count * chunk,
                         split.getRanks());
    };
    return {findStart(number) * segment.granule,
            (findStart(number + 1) - findStart(number)) * segment.granule};
  }

  Shape findShape(Value value, SplitAttr split) const {
    Shape shape(shapeOf(value));
    if (split)
      shape[split.getDim()] = split.getRepeats() * findStretch(split).length;
    return shape;
  }

  Value unfold(Value value, SplitAttr split, Size period) const {
    Shape shape(shapeOf(value));
    shape[split.getDim()] = period;
    shape.insert(shape.begin() + split.getDim(), split.getRepeats());
    return builder.reshape(value, shape);
  }

  Operation *localize(Operation *op, const OpSharding &sharding) {
    SmallVector<Value> operands;
    for (auto [operand, placement] :
         llvm::zip(op->getOperands(), sharding.ports)) {
      if (Value own = made.lookup(operand))
        operands.push_back(own);
      else if (placement.split)
        operands.push_back(cut(operand, placement.split));
      // An addend counts once.
      else if (!placement.partial || number == 0)
        operands.push_back(operand);
    }
    auto shapes = llvm::map_to_vector(op->getResults(), [&](OpResult result) {
      return findShape(result, sharding.ofResult(result).split);
    });
    Operation *local = cloneWith(builder, op, operands, shapes);
    if (SplitAttr split = sharding.ports.front().split;
        split && isa<AttentionOp, AttentionGradOp>(op))
      shiftOrigin(local, split.getDim(), findStretch(split).start);
    return local;
  }

  /// Beneath any views, and without making what a generator would.
  Value cut(Value whole, SplitAttr split) {
    Operation *op = whole.getDefiningOp();
    if (op->hasTrait<trait::View>() || op->hasTrait<trait::Generator>())
      if (std::optional<OpSharding> sharding =
              findChunkedOpSharding(op, op->getNumOperands(), split))
        return localize(op, *sharding)->getResult(0);
    if (auto random = dyn_cast<RandomOp>(op))
      return draw(random, split);
    auto [start, length] = findStretch(split);
    Value part = split.getRepeats() == 1
                     ? builder.slice(whole, split.getDim(), start, length)
                     : builder.slice(unfold(whole, split, split.getPeriod()),
                                     split.getDim() + 1, start, length);
    return builder.reshape(part, findShape(whole, split));
  }

  Value draw(RandomOp random, SplitAttr split) {
    ArrayRef<Size> shape = shapeOf(random);
    Value index = builder.integer(0);
    for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
      Value along = builder.iota(shape, dim);
      index = builder.map<AddOp>(
          builder.map<MulOp>(index, builder.integer(shape[dim])),
          dim == split.getDim() ? cut(along, split) : along);
    }
    return HashOp::create(builder,
                          random.getType().withShape(findShape(random, split)),
                          index, random.getStream());
  }

  Builder &builder;
  int64_t number;
  DenseMap<Value, Value> made;
};

/// Puts the chunks where the region ends, and its followers after them.
void unroll(const ChunkRegion &region, int64_t count,
            DenseSet<Operation *> &gone) {
  Operation *last = region.shardings.back().first;
  Builder builder(last);
  std::vector<Chunk> chunks;
  DenseMap<Value, Value> sums;
  for (int64_t number = 0; number < count; ++number)
    chunks.emplace_back(builder, number).run(region, sums);
  for (const auto &[op, sharding] : llvm::reverse(region.shardings)) {
    builder.setLoc(op->getLoc());
    auto isOutside = [&](OpOperand &use) {
      return !region.shardings.contains(use.getOwner());
    };
    for (OpResult result : op->getResults()) {
      if (llvm::none_of(result.getUses(), isOutside))
        continue;
      Value whole = sums.lookup(result);
      if (SplitAttr split = sharding.ofResult(result).split) {
        auto parts = llvm::map_to_vector(chunks, [&](const Chunk &chunk) {
          return chunk.getUnfolded(result, split);
        });
        whole = builder.reshape(builder.concat(parts, split.getDim() + 1),
                                shapeOf(result));
      }
      result.replaceUsesWithIf(whole, isOutside);
    }
  }
  for (Operation *follower : region.followers)
    follower->moveBefore(last);
  for (Operation *op :
       llvm::reverse(llvm::make_first_range(region.shardings))) {
    gone.insert(op);
    op->erase();
  }
}

class Chunker {
public:
  Chunker(int64_t rows, ArrayRef<int64_t> hints) : rows(rows), hints(hints) {}

  void run(FuncOp function) {
    auto seeds = llvm::filter_to_vector(
        llvm::make_pointer_range(*function.getBody()),
        llvm::IsaPred<MatmulOp, AttentionOp, AttentionGradOp>);
    for (Operation *op : seeds) {
      if (gone.contains(op))
        continue;
      if (auto matmul = dyn_cast<MatmulOp>(op))
        byRows(matmul);
      else
        byHeads(op, isa<AttentionOp>(op) ? 0 : 3);
    }
    eraseDeadOps(function);
  }

private:
  int64_t count(Value value) const {
    return estimate(typeOf(value).getNumElements(), hints);
  }

  bool tryChunks(Value seed, int64_t dim, Segment segment, Size repeats,
                 int64_t most, IsLarge isLarge, int64_t spare) {
    auto chunks = static_cast<int64_t>(std::bit_floor<uint64_t>(
        std::clamp<int64_t>(estimate(segment.count, hints), 0, most)));
    if (chunks < 2)
      return false;
    MeshAxis axis{StringAttr::get(seed.getContext(), "chunks"), chunks};
    std::optional<ChunkRegion> region =
        findChunkRegion(seed, SplitAttr::make(axis, dim, segment, repeats),
                        isLarge, spare, hints);
    if (region)
      unroll(*region, chunks, gone);
    return region.has_value();
  }

  void byRows(MatmulOp matmul) {
    int64_t narrow = count(matmul.getLhs()), wide = count(matmul);
    if (matmul.getType().getRank() != 2 || wide <= narrow || narrow <= 0)
      return;
    Size all = shapeOf(matmul)[0];
    // A chunk of the wide value then takes about as much as all of the narrow.
    int64_t most = std::min(
        {mostChunks, 2 * (wide / narrow), estimate(all, hints) / rows});
    auto isLarge = [&](Operation *, Value value) {
      return count(value) > narrow;
    };
    if (tryChunks(matmul, 0, {all, 1}, 1, most, isLarge, 0))
      return;
    // Where the rows become sequences again, a chunk has a part of each.
    auto users = matmul->getUsers();
    auto reshape = llvm::find_if(users, llvm::IsaPred<ReshapeOp>);
    if (reshape == users.end() || shapeOf(reshape->getResult(0)).size() < 3)
      return;
    Size length = shapeOf(reshape->getResult(0)).drop_back().back();
    if (std::optional<Size> sequences = divideExactly(all, length))
      tryChunks(matmul, 0, {length, 1}, *sequences, most, isLarge, 0);
  }

  void byHeads(Operation *attention, unsigned first) {
    Value query = attention->getOperand(first);
    ArrayRef<Size> shape = shapeOf(query);
    Size groups = shapeOf(attention->getOperand(first + 1))[1];
    std::optional<Size> heads = divideExactly(shape[1], groups);
    if (!heads || estimate(shape[0] * shape[2], hints) < 2 * rows)
      return;
    // The projections are the region's edges. Its output may be saved.
    tryChunks(
        query, 1, {groups, *heads}, 1, mostChunksOfHeads,
        [](Operation *op, Value) { return !isa<MatmulOp>(op); },
        count(query) * 3 / 2);
  }

  int64_t rows;
  ArrayRef<int64_t> hints;
  DenseSet<Operation *> gone;
};

struct ChunkPass : impl::ChunkBase<ChunkPass> {
  using Base::Base;

  void runOnOperation() override {
    auto sizes = llvm::to_vector(hints);
    for (FuncOp function : getOperation().getOps<FuncOp>())
      Chunker(std::max<int64_t>(rows, 1), sizes).run(function);
  }
};

} // namespace
} // namespace dsx
