// Grows a region along the sharding rules, then takes in whatever lies between
// its ops, so that it can run as a whole.

#include "passes/memory/ChunkRegion.h"

#include "passes/analysis/Liveness.h"
#include "passes/analysis/Order.h"

using namespace mlir;

namespace dsx {
namespace {

class Growth {
public:
  /// Returns the elements of the large values that must exist whole.
  int64_t spread(Value seed, SplitAttr split, IsLarge isLarge,
                 ArrayRef<int64_t> hints) {
    llvm::MapVector<Value, SplitAttr> large;
    large[seed] = split;
    auto take = [&](Operation *op, size_t port, SplitAttr own) {
      if (shardings.contains(op))
        return true;
      std::optional<OpSharding> sharding = findChunkedOpSharding(op, port, own);
      if (!sharding)
        return false;
      for (auto [index, placement] : llvm::enumerate(sharding->ports)) {
        Value value = getPort(op, index);
        if (placement.split &&
            !value.getDefiningOp()->hasTrait<trait::Generator>() &&
            isLarge(op, value))
          large.try_emplace(value, placement.split);
      }
      shardings[op] = *sharding;
      return true;
    };
    int64_t whole = 0;
    for (size_t next = 0; next < large.size(); ++next) {
      auto [value, own] = large.begin()[next];
      Operation *maker = value.getDefiningOp();
      bool inside = take(maker,
                         maker->getNumOperands() +
                             cast<OpResult>(value).getResultNumber(),
                         own);
      for (OpOperand &use : value.getUses())
        inside &= take(use.getOwner(), use.getOperandNumber(), own);
      whole += inside ? 0 : estimate(typeOf(value).getNumElements(), hints);
    }
    return whole;
  }

  std::optional<ChunkRegion> close() {
    auto [first, last] = std::ranges::minmax(
        llvm::to_vector(llvm::make_first_range(shardings)), comesBefore);
    auto span =
        llvm::make_range(first->getIterator(), std::next(last->getIterator()));
    DenseSet<Operation *> needed, dependent;
    for (Operation &op : llvm::reverse(span))
      if (shardings.contains(&op) || needed.contains(&op))
        for (Value operand : op.getOperands())
          needed.insert(operand.getDefiningOp());
    ChunkRegion region;
    for (Operation &op : span) {
      if (!shardings.contains(&op) && !dependent.contains(&op))
        continue;
      dependent.insert_range(op.getUsers());
      if (!shardings.contains(&op) && !needed.contains(&op)) {
        // Other data ranks, which may have no chunks, expect it in its place.
        if (isa<MigrateOp>(op))
          return std::nullopt;
        region.followers.push_back(&op);
      } else if ((shardings.contains(&op) || absorb(&op)) && agrees(&op)) {
        region.shardings[&op] = shardings[&op];
      } else {
        return std::nullopt;
      }
    }
    return region;
  }

private:
  std::optional<TensorSharding> findTensorSharding(Value value) const {
    auto found = shardings.find(value.getDefiningOp());
    if (found == shardings.end())
      return std::nullopt;
    return found->second.ofResult(cast<OpResult>(value));
  }

  bool absorb(Operation *op) {
    for (OpOperand &operand : op->getOpOperands())
      if (SplitAttr split = findTensorSharding(operand.get())
                                .value_or(TensorSharding())
                                .split)
        if (std::optional<OpSharding> sharding =
                findChunkedOpSharding(op, operand.getOperandNumber(), split))
          return shardings.try_emplace(op, *sharding).second;
    return false;
  }

  /// Whether it takes the region's values as they are made.
  bool agrees(Operation *op) {
    for (auto [operand, wanted] :
         llvm::zip(op->getOperands(), shardings[op].ports))
      if (findTensorSharding(operand).value_or(wanted) != wanted)
        return false;
    return true;
  }

  DenseMap<Operation *, OpSharding> shardings;
};

} // namespace

std::optional<OpSharding> findChunkedOpSharding(Operation *op, size_t port,
                                                SplitAttr split) {
  auto move = dyn_cast<ReshardOp>(op);
  bool isPlainMove = move && sharesBatch(move.getAxis()) &&
                     !move.getFromAttr() && !move.getToAttr();
  auto along = dyn_cast_if_present<IntegerAttr>(op->getAttr("dim"));
  if ((op->hasTrait<trait::Moves>() && !isPlainMove) || op->hasAttr("spread") ||
      isa<EmbeddingOp, EmbeddingGradOp, DispatchOp, CombineOp, RouteOp>(op) ||
      (along && along.getInt() == split.getDim()))
    return std::nullopt;
  std::optional<OpSharding> sharding = findOpSharding(op, port, split);
  if (!sharding)
    return std::nullopt;
  for (auto [index, placement] : llvm::enumerate(sharding->ports)) {
    bool isOperand = index < op->getNumOperands();
    if (isOperand ? placement.partial && !isa<MatmulOp>(op)
                  : placement.isWhole())
      return std::nullopt;
    if (placement.split && placement.split.getSegments().size() != 1)
      return std::nullopt;
  }
  return sharding;
}

std::optional<ChunkRegion> findChunkRegion(Value seed, SplitAttr split,
                                           IsLarge isLarge, int64_t spare,
                                           ArrayRef<int64_t> hints) {
  Growth growth;
  if (growth.spread(seed, split, isLarge, hints) > spare)
    return std::nullopt;
  return growth.close();
}

} // namespace dsx
