// Turns dense masks and repeated heads back into attention's own structure. A
// mask is split into conditions, and those that compare indices are read as
// linear inequalities.

#include "dialect/Builder.h"
#include "passes/Passes.h"

#include <array>
#include <cmath>

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_RECOGNIZEATTENTION
#include "passes/Passes.h.inc"

namespace {

/// A tensor that is part of a mask `[batch, heads, queries, keys]`.
struct MaskPart {
  Value value;
  /// The mask's dimension for each of the value's; -1 for those of size 1.
  SmallVector<int, 4> dims;

  /// The value's shape as four dimensions that broadcast to the mask.
  Shape getMaskShape() const;
};

/// A query sees a key if it is no later (where `causal`) and all parts hold.
/// A mask that adds to the scores has itself as its one part.
struct MaskStructure {
  bool causal = false;
  SmallVector<MaskPart> parts;
};

constexpr int queryDim = 2, keyDim = 3;
/// Masks are shallow; the limit bounds the work on graphs that are not.
constexpr int maxDepth = 12;

/// Operand `index` of the op that defines `part`, which broadcasts to it.
MaskPart followOperand(const MaskPart &part, unsigned index) {
  Value operand = part.value.getDefiningOp()->getOperand(index);
  ArrayRef<Size> shape = shapeOf(operand);
  MaskPart result{operand, {}};
  for (auto [size, dim] :
       llvm::zip(shape, ArrayRef(part.dims).take_back(shape.size())))
    result.dims.push_back(size == 1 ? -1 : dim);
  return result;
}

/// Looks through broadcasts, and reshapes that only move dimensions of size 1.
MaskPart skipViews(MaskPart part) {
  if (part.value.getDefiningOp<BroadcastOp>())
    return skipViews(followOperand(part, 0));
  auto reshape = part.value.getDefiningOp<ReshapeOp>();
  if (!reshape)
    return part;
  auto isLong = [](Size size) { return size != 1; };
  if (!llvm::equal(llvm::make_filter_range(shapeOf(reshape.getInput()), isLong),
                   llvm::make_filter_range(shapeOf(reshape), isLong)))
    return part;
  llvm::erase(part.dims, -1);
  MaskPart input{reshape.getInput(), {}};
  const int *dim = part.dims.begin();
  for (Size size : shapeOf(input.value))
    input.dims.push_back(isLong(size) ? *dim++ : -1);
  return skipViews(input);
}

/// An integer that is linear in the indices of the mask.
struct Linear {
  std::array<int64_t, 4> slopes{};
  Size offset;

  Linear plus(const Linear &other, int64_t factor) const {
    Linear sum{slopes, offset + other.offset * factor};
    for (auto [slope, added] : llvm::zip(sum.slopes, other.slopes))
      slope += factor * added;
    return sum;
  }
};

std::optional<Linear> readLinear(MaskPart part, int depth);

/// The first operand of the part's op plus `factor` times the second.
std::optional<Linear> readSum(const MaskPart &part, int64_t factor, int depth) {
  std::optional<Linear> lhs = readLinear(followOperand(part, 0), depth + 1);
  std::optional<Linear> rhs = readLinear(followOperand(part, 1), depth + 1);
  if (!lhs || !rhs)
    return std::nullopt;
  return lhs->plus(*rhs, factor);
}

std::optional<Linear> readLinear(MaskPart part, int depth) {
  part = skipViews(part);
  Operation *op = part.value.getDefiningOp();
  if (depth > maxDepth || !elementOf(part.value).isInteger(64))
    return std::nullopt;
  if (isa<AddOp, SubOp>(op))
    return readSum(part, isa<AddOp>(op) ? 1 : -1, depth);
  Linear linear;
  if (auto iota = dyn_cast<IotaOp>(op)) {
    if (int dim = part.dims[iota.getDim()]; dim >= 0)
      linear.slopes[dim] = 1;
    return linear;
  }
  auto constant = dyn_cast<ConstantOp>(op);
  if (!constant || isa<FloatAttr>(constant.getValue()))
    return std::nullopt;
  auto size = dyn_cast<SizeAttr>(constant.getValue());
  linear.offset =
      size ? size.getValue() : cast<IntegerAttr>(constant.getValue()).getInt();
  return linear;
}

/// Reads a comparison, or with `negated` its opposite, as `linear <= 0`.
std::optional<Linear> readInequality(const MaskPart &part, bool negated) {
  Operation *op = part.value.getDefiningOp();
  if (!isa<LeOp, LtOp>(op))
    return std::nullopt;
  std::optional<Linear> difference = readSum(part, -1, 0);
  if (!difference)
    return std::nullopt;
  bool strict = isa<LtOp>(op) != negated;
  return Linear{{}, strict ? 1 : 0}.plus(*difference, negated ? -1 : 1);
}

/// Records the condition in `structure` if it is causal or always holds.
bool absorb(const MaskPart &part, bool negated, MaskStructure &structure) {
  if (std::optional<double> constant = matchConstant(part.value))
    return (*constant != 0) != negated;
  if (part.value.getDefiningOp<NotOp>())
    return absorb(skipViews(followOperand(part, 0)), !negated, structure);
  std::optional<Linear> bound = readInequality(part, negated);
  if (!bound)
    return false;
  Linear causal;
  causal.slopes[keyDim] = 1;
  causal.slopes[queryDim] = -1;
  if (bound->slopes == causal.slopes && bound->offset == 0) {
    structure.causal = true;
    return true;
  }
  // Indices are never negative.
  return bound->offset.getConstant().value_or(1) <= 0 &&
         llvm::all_of(bound->slopes, [](int64_t slope) { return slope <= 0; });
}

void collectConditions(MaskPart part, int depth, MaskStructure &structure) {
  part = skipViews(part);
  if (part.value.getDefiningOp<AndOp>() && depth < maxDepth) {
    collectConditions(followOperand(part, 0), depth + 1, structure);
    collectConditions(followOperand(part, 1), depth + 1, structure);
  } else if (!absorb(part, /*negated=*/false, structure)) {
    structure.parts.push_back(part);
  }
}

/// Takes apart an added mask that chooses between 0 and minus infinity.
bool collectAdded(const MaskPart &part, MaskStructure &structure) {
  auto select = part.value.getDefiningOp<SelectOp>();
  if (!select)
    return matchConstant(part.value) == 0.0;
  std::optional<double> onTrue = matchConstant(select.getOnTrue());
  std::optional<double> onFalse = matchConstant(select.getOnFalse());
  MaskPart condition = skipViews(followOperand(part, 0));
  if (onTrue == 0.0 && onFalse == -HUGE_VAL) {
    collectConditions(condition, 0, structure);
    return true;
  }
  return onTrue == -HUGE_VAL && onFalse == 0.0 &&
         absorb(condition, /*negated=*/true, structure);
}

Shape MaskPart::getMaskShape() const {
  Shape shape(4, 1);
  for (auto [size, dim] : llvm::zip(shapeOf(value), dims))
    if (dim >= 0)
      shape[dim] = size;
  return shape;
}

MaskStructure analyzeMask(Value mask) {
  MaskPart whole{mask, {}};
  for (auto [dim, size] : llvm::enumerate(shapeOf(mask)))
    whole.dims.push_back(size == 1 ? -1 : static_cast<int>(dim));
  whole = skipViews(whole);
  MaskStructure structure;
  if (elementOf(mask).isInteger(1))
    collectConditions(whole, 0, structure);
  else if (!collectAdded(whole, structure))
    structure.parts.push_back(whole);
  return structure;
}

template <typename Op>
void structureMask(Op op) {
  if (!op.getMask())
    return;
  MaskStructure structure = analyzeMask(op.getMask());
  Builder builder(op);
  Value mask;
  for (const MaskPart &part : structure.parts) {
    Value next = builder.reshape(part.value, part.getMaskShape());
    mask = mask ? builder.map<AndOp>(mask, next) : next;
  }
  op.getMaskMutable().assign(mask ? ValueRange(mask) : ValueRange());
  op.setCausal(op.getCausal() || structure.causal);
}

/// Matches `[b, g, 1, k, d]`, broadcast to `[b, g, r, k, d]` and reshaped to
/// `[b, g*r, k, d]`.
BroadcastOp matchRepeat(Value heads) {
  auto reshape = heads.getDefiningOp<ReshapeOp>();
  auto repeat =
      reshape ? reshape.getInput().getDefiningOp<BroadcastOp>() : nullptr;
  if (!repeat || repeat.getType().getRank() != 5)
    return nullptr;
  ArrayRef<Size> s = shapeOf(repeat);
  bool matches = shapeOf(heads).equals({s[0], s[1] * s[2], s[3], s[4]}) &&
                 shapeOf(repeat.getInput()).equals({s[0], s[1], 1, s[3], s[4]});
  return matches ? repeat : nullptr;
}

/// Matches the gradient of `repeat`, as the only use of `gradient`.
ReduceOp matchRepeatGrad(Value gradient, BroadcastOp repeat) {
  if (!gradient.hasOneUse())
    return nullptr;
  auto reshape = dyn_cast<ReshapeOp>(*gradient.user_begin());
  if (!reshape || !reshape->hasOneUse() || shapeOf(reshape) != shapeOf(repeat))
    return nullptr;
  auto sum = dyn_cast<ReduceOp>(*reshape->user_begin());
  bool matches = sum && sum.getKind() == "sum" &&
                 shapeOf(sum) == shapeOf(repeat.getInput());
  return matches ? sum : nullptr;
}

/// Makes `operand` the heads before they were repeated.
void ungroup(OpOperand &operand, BroadcastOp repeat) {
  ArrayRef<Size> s = shapeOf(repeat);
  operand.set(Builder(operand.getOwner())
                  .reshape(repeat.getInput(), {s[0], s[1], s[3], s[4]}));
}

/// Takes the gradient straight from attention, which sums over the repeats.
void ungroupGrad(Value gradient, ReduceOp sum, Value grouped) {
  gradient.setType(typeOf(gradient).withShape(shapeOf(grouped)));
  if (!sum)
    return;
  Operation *reshape = sum.getInput().getDefiningOp();
  sum.replaceAllUsesWith(Builder(sum).reshape(gradient, shapeOf(sum)));
  sum.erase();
  reshape->erase();
}

template <typename Op>
void groupHeads(Op op) {
  BroadcastOp keys = matchRepeat(op.getKey());
  BroadcastOp values = matchRepeat(op.getValue());
  if (!keys || !values || shapeOf(keys)[1] != shapeOf(values)[1])
    return;
  auto grad = dyn_cast<AttentionGradOp>(op.getOperation());
  ReduceOp keySum, valueSum;
  if (grad) {
    keySum = matchRepeatGrad(grad.getKeyGrad(), keys);
    valueSum = matchRepeatGrad(grad.getValueGrad(), values);
    if ((!keySum && !grad.getKeyGrad().use_empty()) ||
        (!valueSum && !grad.getValueGrad().use_empty()))
      return;
  }
  ungroup(op.getKeyMutable(), keys);
  ungroup(op.getValueMutable(), values);
  if (grad) {
    ungroupGrad(grad.getKeyGrad(), keySum, op.getKey());
    ungroupGrad(grad.getValueGrad(), valueSum, op.getValue());
  }
}

struct RecognizeAttentionPass
    : impl::RecognizeAttentionBase<RecognizeAttentionPass> {
  void runOnOperation() override {
    for (FuncOp function : getOperation().getOps<FuncOp>()) {
      for (AttentionOp op : llvm::to_vector(function.getOps<AttentionOp>())) {
        structureMask(op);
        groupHeads(op);
      }
      for (auto op : llvm::to_vector(function.getOps<AttentionGradOp>())) {
        // A mask with a gradient is a learned bias, whose shape must stay.
        if (!op.getMaskGrad())
          structureMask(op);
        groupHeads(op);
      }
    }
  }
};

} // namespace
} // namespace dsx
