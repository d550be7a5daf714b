// An op treats tokens alike and apart if the sharding rules can split it both
// by rows and by positions. It can then take any tokens, as one row.

#include "passes/tokens/TokenRegion.h"

#include "passes/sharding/Pieces.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace dsx {
namespace {

bool hasTokens(const TokenDims &dims) {
  return llvm::all_of(dims, [](TensorSharding each) { return each.split; });
}

bool isSum(const TokenDims &dims) {
  return llvm::all_of(dims, [](TensorSharding each) { return each.partial; });
}

bool isWhole(const TokenDims &dims) {
  return llvm::all_of(dims, [](TensorSharding each) { return each.isWhole(); });
}

/// Whether all rows share it, as they do a table of positions.
bool hasOnlyPositions(const TokenDims &dims) {
  return dims.size() == 2 && dims[0].isWhole() && dims[1].split;
}

SplitAttr splitTokens(MLIRContext *context, int64_t dim, Size count,
                      Size granule, Size repeats) {
  // No count is a multiple of this prime, so each token stays a granule.
  constexpr int64_t parts = (int64_t{1} << 31) - 1;
  return SplitAttr::make({StringAttr::get(context, "tokens"), parts}, dim,
                         {{count, granule}}, repeats);
}

/// Turns a tensor into a matrix with a row for each token, and back.
class TokenMatrix {
public:
  /// The tensor is seen as `[a, m, b, n, c]`, with its tokens along `m` and
  /// `n`.
  TokenMatrix(ArrayRef<Size> shape, const TokenDims &dims) {
    SmallVector<std::tuple<Size, Size, int64_t>> factors;
    for (auto [number, each] : llvm::enumerate(dims))
      if (SplitAttr split = each.split)
        factors.emplace_back(product(shape.take_front(split.getDim())) *
                                 split.getRepeats(),
                             split.getSegments().front().count, number);
    auto ends = [](const auto &factor) {
      return get<0>(factor) * get<1>(factor);
    };
    if (factors.size() == 2 &&
        !divideExactly(get<0>(factors[1]), ends(factors[0])))
      std::swap(factors[0], factors[1]);
    Size before = 1;
    order.resize(factors.size());
    for (const auto &factor : factors) {
      order[factors.size() == 2 ? get<2>(factor) : 0] = std::ssize(view) + 1;
      view.append(
          {divideExactly(get<0>(factor), before).value_or(0), get<1>(factor)});
      before = ends(factor);
    }
    view.push_back(divideExactly(product(shape), before).value_or(0));
    tokenDims = order.size();
    for (int64_t dim = 0; dim < std::ssize(view); dim += 2)
      order.push_back(dim);
  }

  Value flatten(Builder &builder, Value tensor) const {
    tensor = builder.transpose(builder.reshape(tensor, view), order);
    ArrayRef<Size> shape = shapeOf(tensor);
    return builder.reshape(tensor, {product(shape.take_front(tokenDims)),
                                    product(shape.drop_front(tokenDims))});
  }

  Value unflatten(Builder &builder, Value matrix, ArrayRef<Size> shape) const {
    Shape turned;
    SmallVector<int64_t> back(order.size());
    for (auto [to, from] : llvm::enumerate(order)) {
      turned.push_back(view[from]);
      back[from] = static_cast<int64_t>(to);
    }
    return builder.reshape(
        builder.transpose(builder.reshape(matrix, turned), back), shape);
  }

  /// The same for one row of `count` tokens.
  TokenMatrix withTokens(Size count) const {
    TokenMatrix fewer = *this;
    fewer.view[order[0]] = 1;
    fewer.view[order[tokenDims - 1]] = count;
    return fewer;
  }

private:
  Shape view;
  /// Rows, positions, and the other dimensions of the view.
  SmallVector<int64_t> order;
  size_t tokenDims;
};

Value lookUp(Builder &builder, Value table, Value indices) {
  Shape shape{shapeOf(indices)[0], shapeOf(table)[1]};
  return EmbeddingOp::create(
      builder, deriveType(elementOf(table), shape, {table, indices}), table,
      indices);
}

} // namespace

TokenRegion::TokenRegion(CrossEntropyOp loss, ArrayRef<Size> counts,
                         Follows follows, Hides hides)
    : loss(loss), counts(counts) {
  TokenDims &dims = tokens[loss.getLogits()];
  for (size_t index = 0; index < counts.size(); ++index)
    dims.push_back({splitTokens(loss.getContext(), 0, counts[index],
                                product(counts.drop_front(index + 1)),
                                product(counts.take_front(index)))});
  spread(follows, hides);
  shrink();
}

std::optional<TokenRegion::Ports> TokenRegion::findPorts(Operation *op,
                                                         size_t port,
                                                         const TokenDims &dims,
                                                         Hides hides) const {
  size_t count = op->getNumOperands() + op->getNumResults();
  if (isa<AttentionOp, AttentionGradOp>(op)) {
    TokenDims own;
    for (auto [index, size] : llvm::enumerate(counts))
      own.push_back({splitTokens(
          op->getContext(), index + 1 < counts.size() ? 0 : 2, size, 1, 1)});
    return own == dims && hides(op) ? std::optional(Ports(count, own))
                                    : std::nullopt;
  }
  if (op->hasTrait<trait::Moves>() || isa<PinOp>(op))
    return std::nullopt;
  Ports found(count);
  for (TensorSharding factor : dims) {
    // These would tell positions apart.
    if (auto along = dyn_cast_if_present<IntegerAttr>(op->getAttr("dim"));
        along && along.getInt() == factor.split.getDim())
      return std::nullopt;
    std::optional<OpSharding> sharding = findOpSharding(op, port, factor.split);
    if (!sharding || splitsVocabulary(op, *sharding))
      return std::nullopt;
    for (auto [each, placement] : llvm::zip(found, sharding->ports))
      each.push_back(placement);
  }
  for (auto [index, each] : llvm::enumerate(found))
    if (!hasTokens(each) && !isSum(each) &&
        !(index < op->getNumOperands() &&
          (isWhole(each) || hasOnlyPositions(each))))
      return std::nullopt;
  return found;
}

/// Whether it tells the tokens with a label, or is made from the labels for
/// each logit. Neither should be made for all tokens first.
bool TokenRegion::isMask(Value value) const {
  CrossEntropyOp seed = loss;
  return needsLabel(value) || (elementOf(value).isInteger(1) &&
                               shapeOf(value) == shapeOf(seed.getLogits()));
}

void TokenRegion::spread(Follows follows, Hides hides) {
  auto take = [&](Operation *op, size_t port, const TokenDims &dims) {
    std::optional<Ports> found =
        contains(op) ? std::nullopt : findPorts(op, port, dims, hides);
    if (!found)
      return;
    for (auto [index, each] : llvm::enumerate(*found))
      if (const auto *known = tokens.find(getPort(op, index));
          known != tokens.end() && known->second != each)
        return;
    for (auto [index, each] : llvm::enumerate(*found))
      if (hasTokens(each))
        tokens.try_emplace(getPort(op, index), each);
    ports[op] = *found;
  };
  // NOLINTNEXTLINE(modernize-loop-convert): it grows meanwhile.
  for (size_t next = 0; next < tokens.size(); ++next) {
    auto [value, dims] = tokens.begin()[next];
    if (!follows(value) && !isMask(value))
      continue;
    Operation *maker = value.getDefiningOp();
    take(maker,
         maker->getNumOperands() + cast<OpResult>(value).getResultNumber(),
         dims);
    for (OpOperand &use : value.getUses())
      take(use.getOwner(), use.getOperandNumber(), dims);
  }
}

/// Whether `condition` is false for each token without a label.
bool TokenRegion::needsLabel(Value condition) const {
  while (isa<ReshapeOp, BroadcastOp>(condition.getDefiningOp()))
    condition = condition.getDefiningOp()->getOperand(0);
  CrossEntropyOp seed = loss;
  auto differs = condition.getDefiningOp<NeOp>();
  return differs && differs.getLhs() == seed.getTargets() &&
         matchConstant(differs.getRhs()) ==
             static_cast<double>(seed.getIgnoreAttr().getInt());
}

/// Zero times a dropped token's activation counts as zero, even if that is not
/// finite.
bool TokenRegion::givesZeros(Operation *op, OpResult result) const {
  const Ports &own = ports.at(op);
  auto isZero = [&](size_t index) {
    Value operand = op->getOperand(index);
    return matchConstant(operand) == 0.0 ||
           (hasTokens(own[index]) && zeros.contains(operand));
  };
  auto areZero = [&](size_t first) {
    return llvm::all_of(llvm::seq<size_t>(first, op->getNumOperands()), isZero);
  };
  if (needsLabel(result))
    return true;
  if (isa<CrossEntropyOp, CrossEntropyGradOp>(op)) {
    CrossEntropyOp seed = loss;
    return result.getResultNumber() == 0 &&
           op->getOperands().back() == seed.getTargets() &&
           op->getAttr("ignore") == seed.getIgnoreAttr();
  }
  if (isa<MatmulOp>(op))
    return (isZero(0) || isZero(1)) && (isSum(own.back()) || areZero(2));
  if (isa<MulOp, GroupedMatmulGradOp>(op))
    return isZero(0) || isZero(1);
  if (isa<AddOp, SubOp, ConcatOp>(op))
    return areZero(0);
  if (isa<SelectOp>(op))
    return isZero(2) && (isZero(0) || isZero(1));
  if (auto aten = dyn_cast<AtenOp>(op)) {
    StringRef name = aten.getOp().split('.').first.rtrim('_');
    if (name == "aten::scatter" || name == "aten::scatter_add")
      return op->getNumOperands() == 3 && isZero(0) && isZero(2);
    return name == "aten::gather" && isZero(0);
  }
  return (op->hasTrait<trait::View>() ||
          isa<DivOp, NegOp, CastOp, ReduceOp, ReachedOp, AttentionGradOp,
              EmbeddingGradOp, DispatchOp, CombineOp, GroupedMatmulOp>(op)) &&
         isZero(0);
}

bool TokenRegion::canLeave(OpResult result) const {
  return zeros.contains(result) &&
         !(sorted.contains(result) && tokens.contains(result));
}

void TokenRegion::shrink() {
  for (Operation &op : *loss->getBlock()) {
    if (!contains(&op))
      continue;
    ops.push_back(&op);
    bool sorts =
        isa<RouteOp>(op) || (!isa<CombineOp>(op) &&
                             llvm::any_of(op.getOperands(), [&](Value operand) {
                               return sorted.contains(operand);
                             }));
    for (OpResult result : op.getResults()) {
      if (givesZeros(&op, result))
        zeros.insert(result);
      if (sorts && (isa<RouteOp>(op) || tokens.contains(result)))
        sorted.insert(result);
    }
  }
  for (Operation *op : llvm::reverse(ops)) {
    auto staysWithin = [&](OpResult result) {
      return (tokens.contains(result) || isa<RouteOp>(op)) &&
             llvm::all_of(result.getUses(), [&](OpOperand &use) {
               auto user = ports.find(use.getOwner());
               return user != ports.end() &&
                      !isWhole(user->second[use.getOperandNumber()]);
             });
    };
    // A dropped query's gradient would reach the keys that are kept.
    bool spills = isa<AttentionGradOp>(op) && !canLeave(op->getResult(0));
    if (spills || !llvm::all_of(op->getResults(), [&](OpResult result) {
          return canLeave(result) || staysWithin(result);
        }))
      ports.erase(op);
  }
  llvm::erase_if(ops, [&](Operation *op) { return !contains(op); });
  // Fewer tokens have another order, and other dropout in attention.
  auto isTorn = [&](Operation *op) {
    if (auto grad = dyn_cast<AttentionGradOp>(op);
        grad && !contains(grad.getLse().getDefiningOp()))
      return true;
    bool needsOrder =
        isa<DispatchOp, CombineOp, GroupedMatmulOp, GroupedMatmulGradOp>(op);
    return (needsOrder && !sorted.contains(op->getOperands().back())) ||
           llvm::any_of(op->getOperands(), [&](Value operand) {
             return sorted.contains(operand) &&
                    !contains(operand.getDefiningOp());
           });
  };
  if (!contains(loss) || llvm::any_of(ops, isTorn)) {
    ops.clear();
    ports.clear();
  }
}

bool TokenRegion::crosses(Value value) const {
  return tokens.contains(value) &&
         llvm::any_of(value.getUsers(), [&](Operation *user) {
           return contains(user) != contains(value.getDefiningOp());
         });
}

bool TokenRegion::readsOwnSum() const {
  return llvm::any_of(ops, [&](Operation *op) {
    return llvm::any_of(op->getOperands(), [&](Value operand) {
      return contains(operand.getDefiningOp()) && !tokens.contains(operand);
    });
  });
}

Shape TokenRegion::Copy::findShape(Value value, const TokenDims &dims) const {
  Shape shape(shapeOf(value));
  for (auto [count, each] : llvm::zip(region.counts, dims))
    if (each.split)
      shape[each.split.getDim()] =
          divideExactly(shape[each.split.getDim()], count).value_or(0);
  if (SplitAttr positions = dims.back().split)
    shape[positions.getDim()] = shape[positions.getDim()] * shapeOf(indices)[0];
  return shape;
}

Value TokenRegion::Copy::enter(Builder &builder, Value value,
                               const TokenDims &dims) {
  if (Value own = made.lookup(value))
    return own;
  if (!dims.back().split)
    return value;
  Value &known = entered[{value, dims.front().split, dims.back().split}];
  if (known)
    return known;
  Shape shape = findShape(value, dims);
  if (auto constant = value.getDefiningOp<ConstantOp>())
    return known =
               ConstantOp::create(builder, constant.getType().withShape(shape),
                                  constant.getValue());
  Value rows = indices;
  if (hasOnlyPositions(dims)) {
    Value all =
        builder.broadcast(builder.iota(region.counts, 1), region.counts);
    all = builder.reshape(all, {product(region.counts), 1});
    rows = builder.reshape(lookUp(builder, all, indices), shapeOf(indices));
  }
  TokenMatrix matrix(shapeOf(value), dims);
  Value chosen = lookUp(builder, matrix.flatten(builder, value), rows);
  return known = matrix.withTokens(shapeOf(indices)[0])
                     .unflatten(builder, chosen, shape);
}

void TokenRegion::Copy::add(Builder &builder, Operation *op) {
  builder.setLoc(op->getLoc());
  const Ports &own = region.ports.at(op);
  SmallVector<Value> operands;
  for (auto [operand, dims] : llvm::zip(op->getOperands(), own))
    operands.push_back(enter(builder, operand, dims));
  SmallVector<Shape> shapes;
  for (auto [result, dims] :
       llvm::zip(op->getResults(), llvm::drop_begin(own, op->getNumOperands())))
    shapes.push_back(findShape(result, dims));
  Operation *copy = cloneWith(builder, op, operands, shapes);
  for (auto [result, fewer] : llvm::zip(op->getResults(), copy->getResults()))
    made[result] = fewer;
}

void TokenRegion::Copy::add(Builder &builder, Operation *op, Sums &sums) {
  add(builder, op);
  auto isWithin = [&](Operation *user) { return region.contains(user); };
  for (OpResult result : op->getResults())
    if (!llvm::all_of(result.getUsers(), isWithin))
      sums[result] = finish(builder, result, sums.lookup(result));
}

Value TokenRegion::Copy::finish(Builder &builder, OpResult result, Value sum) {
  Value own = made.at(result);
  const auto *dims = region.tokens.find(result);
  if (dims == region.tokens.end()) {
    Operation *op = own.getDefiningOp();
    if (!sum)
      return own;
    if (!isa<MatmulOp>(op))
      return AddOp::create(builder, own.getType(), sum, own);
    // The first copy has the addend, if there is one.
    cast<MatmulOp>(op).getAddendMutable().assign(sum);
    return own;
  }
  TokenMatrix matrix(shapeOf(result), dims->second);
  Value rows = matrix.withTokens(shapeOf(indices)[0]).flatten(builder, own);
  TensorType type =
      deriveType(elementOf(rows), {product(region.counts), shapeOf(rows)[1]},
                 {rows, indices});
  Value all = EmbeddingGradOp::create(builder, type, rows, indices,
                                      sum ? matrix.flatten(builder, sum) : sum,
                                      /*padding=*/nullptr);
  return matrix.unflatten(builder, all, shapeOf(result));
}

Shape findTokenCounts(CrossEntropyOp loss) {
  Value targets = loss.getTargets();
  if (auto flatten = targets.getDefiningOp<ReshapeOp>())
    targets = flatten.getInput();
  Shape counts(shapeOf(targets));
  llvm::erase(counts, 1);
  return counts.size() == 2 ? counts : Shape{shapeOf(loss.getTargets())[0]};
}

Value buildIsLabelled(Builder &builder, CrossEntropyOp loss) {
  return builder.map<NeOp>(loss.getTargets(),
                           builder.integer(loss.getIgnoreAttr().getInt()));
}

Value buildIndices(Builder &builder, Value kept) {
  int64_t number = 0;
  kept.getDefiningOp()->getParentOfType<ModuleOp>().walk(
      [&](MeasureOp op) { number = std::max(number, op.getIndex() + 1); });
  Size all = shapeOf(kept)[0];
  Value counts =
      builder.reshape(builder.cast(kept, builder.getI64Type()), {1, all});
  return MeasureOp::create(
      builder, typeOf(counts).withShape({Size::measured(number, all)}), counts,
      /*bounded=*/true);
}

bool hoistFromInputs(Value value) {
  llvm::SetVector<Operation *> needed;
  needed.insert(value.getDefiningOp());
  for (size_t next = 0; next < needed.size(); ++next) {
    Operation *op = needed[next];
    if (!isa<InputOp>(op) && (!isPure(op) || isa<WeightOp, ReadOp>(op) ||
                              op->hasTrait<trait::Moves>()))
      return false;
    for (Value operand : op->getOperands())
      needed.insert(operand.getDefiningOp());
  }
  // No operand need tie an op to the dsx.measure of its size.
  Block *block = needed.front()->getBlock();
  for (MeasureOp measure : block->getOps<MeasureOp>())
    if (!needed.contains(measure) && measure->isBeforeInBlock(needed.front()) &&
        llvm::any_of(needed, [&](Operation *op) {
          return typeOf(op->getResult(0)).findMeasured() == measure.getIndex();
        }))
      return false;
  auto ordered = llvm::filter_to_vector(
      llvm::make_pointer_range(*block),
      [&](Operation *op) { return needed.contains(op); });
  for (Operation *op : llvm::reverse(ordered))
    op->moveBefore(block, block->begin());
  return true;
}

} // namespace dsx
