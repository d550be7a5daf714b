// A mask is split into conditions, and those that compare integers are read as
// linear inequalities. Nothing is assumed of the values of any input.

#include "passes/simplify/MaskStructure.h"

#include <cmath>

using namespace mlir;

namespace dsx {
namespace {

constexpr int headDim = 1, queryDim = 2, keyDim = 3;
/// Masks are shallow; the limit bounds the work on graphs that are not.
constexpr int maxDepth = 12;
constexpr int64_t widestWindow = int64_t{1} << 40;

MaskPart indexAlong(int dim) { return {nullptr, {dim}}; }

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

/// 0 if it describes queries, 1 if keys, and otherwise nothing.
std::optional<size_t> findSide(const MaskPart &part) {
  auto has = [&](int dim) { return llvm::is_contained(part.dims, dim); };
  if (has(headDim) || (has(queryDim) && has(keyDim)))
    return std::nullopt;
  return has(queryDim) ? 0 : 1;
}

/// A sum of integer tensors and indices.
struct Linear {
  Linear plus(const Linear &other, int64_t factor) const {
    Linear sum{terms, offset + other.offset * factor};
    for (const auto &[part, slope] : other.terms) {
      auto *same = llvm::find_if(
          sum.terms, [&](const auto &term) { return term.first == part; });
      if (same == sum.terms.end())
        sum.terms.emplace_back(part, factor * slope);
      else
        same->second += factor * slope;
    }
    llvm::erase_if(sum.terms,
                   [](const auto &term) { return term.second == 0; });
    return sum;
  }

  SmallVector<std::pair<MaskPart, int64_t>, 2> terms;
  Size offset;
};

Linear readLinear(MaskPart part, int depth);

/// The first operand of the part's op plus `factor` times the second.
Linear readSum(const MaskPart &part, int64_t factor, int depth) {
  return readLinear(followOperand(part, 0), depth + 1)
      .plus(readLinear(followOperand(part, 1), depth + 1), factor);
}

Linear readLinear(MaskPart part, int depth) {
  part = skipViews(part);
  Operation *op = part.value.getDefiningOp();
  if (auto constant = dyn_cast<ConstantOp>(op)) {
    if (auto size = dyn_cast<SizeAttr>(constant.getValue()))
      return {{}, size.getValue()};
    if (auto number = dyn_cast<IntegerAttr>(constant.getValue()))
      return {{}, number.getInt()};
  }
  // Narrower integers could wrap around.
  if (depth > maxDepth || !elementOf(part.value).isInteger(64))
    return {{{part, 1}}, 0};
  if (isa<AddOp, SubOp>(op)) {
    Linear sum = readSum(part, isa<AddOp>(op) ? 1 : -1, depth);
    // A position may itself be a sum.
    return sum.terms.size() > 1 && findSide(part) ? Linear{{{part, 1}}, 0}
                                                  : sum;
  }
  if (isa<NegOp>(op) ||
      (isa<MulOp>(op) && matchConstant(op->getOperand(1)) == -1.0))
    return Linear().plus(readLinear(followOperand(part, 0), depth + 1), -1);
  auto iota = dyn_cast<IotaOp>(op);
  if (!iota)
    return {{{part, 1}}, 0};
  int dim = part.dims[iota.getDim()];
  return dim < 0 ? Linear() : Linear{{{indexAlong(dim), 1}}, 0};
}

/// Reads a comparison, or with `negated` its opposite, as sums that are all at
/// most 0. There are none if it is no inequality of integers.
SmallVector<Linear, 2> readInequality(const MaskPart &part, bool negated) {
  Operation *op = part.value.getDefiningOp();
  if (!isa<LeOp, LtOp>(op) || elementOf(op->getOperand(0)).isInteger(1) ||
      !elementOf(op->getOperand(0)).isInteger())
    return {};
  MaskPart lesser = skipViews(followOperand(part, negated ? 1 : 0));
  Linear rest = Linear{{}, isa<LtOp>(op) != negated ? 1 : 0}.plus(
      readLinear(followOperand(part, negated ? 0 : 1), 0), -1);
  if (!lesser.value.getDefiningOp<AbsOp>())
    return {rest.plus(readLinear(lesser, 0), 1)};
  Linear inner = readLinear(followOperand(lesser, 0), 0);
  return {rest.plus(inner, 1), rest.plus(inner, -1)};
}

/// Indices are never negative.
bool alwaysHolds(const Linear &bound) {
  return bound.offset.getConstant().value_or(1) <= 0 &&
         llvm::all_of(bound.terms, [](const auto &term) {
           return !term.first.value && term.second < 0;
         });
}

/// As `[b, 1, n, 1]`, where `b` and `n` may be 1.
Value buildColumn(Builder &builder, const MaskPart &part, size_t side,
                  Size length) {
  if (!part.value)
    return builder.iota({1, 1, length, 1}, 2);
  Shape shape = part.getMaskShape();
  return builder.reshape(part.value, {shape[0], 1, shape[queryDim + side], 1});
}

Value joinColumns(Builder &builder, SmallVector<Value> columns, Size rows,
                  Size length) {
  Shape shape{rows, 1, length, 1};
  columns.insert(columns.begin() + 1, builder.iota(shape, 0));
  for (Value &column : columns)
    column =
        builder.broadcast(builder.cast(column, builder.getI64Type()), shape);
  return builder.concat(columns, 3);
}

} // namespace

MaskPart MaskPart::of(Value mask) {
  MaskPart whole{mask, {}};
  int first = 4 - static_cast<int>(shapeOf(mask).size());
  for (auto [dim, size] : llvm::enumerate(shapeOf(mask)))
    whole.dims.push_back(size == 1 ? -1 : first + static_cast<int>(dim));
  return skipViews(whole);
}

Shape MaskPart::getMaskShape() const {
  Shape shape(4, 1);
  for (auto [size, dim] : llvm::zip(shapeOf(value), dims))
    if (dim >= 0)
      shape[dim] = size;
  return shape;
}

MaskStructure::MaskStructure(ArrayRef<Size> scores, bool causal)
    : scores(scores), causal(causal) {
  if (!causal)
    return;
  positions = {indexAlong(queryDim), indexAlong(keyDim)};
  right = 0;
}

void MaskStructure::require(Value mask, bool negated) {
  collect({MaskPart::of(mask), negated}, 0);
}

bool MaskStructure::add(Value mask) {
  MaskPart part = MaskPart::of(mask);
  // A cast to f16 would make an infinity of what is finite.
  while (part.value.getDefiningOp<CastOp>() && !elementOf(part.value).isF16())
    part = skipViews(followOperand(part, 0));
  auto select = part.value.getDefiningOp<SelectOp>();
  if (!select)
    return matchConstant(part.value) == 0.0;
  auto read = [&](unsigned index) {
    return matchConstant(skipViews(followOperand(part, index)).value);
  };
  bool negated = read(2) == 0.0;
  std::optional<double> hidden = read(negated ? 1 : 2);
  if (read(negated ? 2 : 1) != 0.0 || !hidesKey(hidden))
    return false;
  finite += hidden == -HUGE_VAL ? 0 : 1;
  collect({followOperand(part, 0), negated}, 0);
  return true;
}

void MaskStructure::collect(Condition condition, int depth) {
  auto &[part, negated] = condition;
  part = skipViews(part);
  Operation *op = part.value.getDefiningOp();
  if (std::optional<double> constant = matchConstant(part.value);
      constant && (*constant != 0) != negated)
    return;
  if (depth < maxDepth && isa<NotOp>(op))
    return collect({followOperand(part, 0), !negated}, depth + 1);
  if (depth < maxDepth && (negated ? isa<OrOp>(op) : isa<AndOp>(op))) {
    collect({followOperand(part, 0), negated}, depth + 1);
    return collect({followOperand(part, 1), negated}, depth + 1);
  }
  if (SmallVector<Linear, 2> bounds = readInequality(part, negated);
      !bounds.empty() && llvm::all_of(bounds, alwaysHolds))
    return;
  bool isCausal = false;
  isAllKnown &= readWindow(condition, isCausal) || readSegments(condition) ||
                readPadding(condition);
  causal |= isCausal;
  if (!isCausal)
    conditions.push_back(condition);
}

bool MaskStructure::readPadding(const Condition &condition) {
  std::optional<size_t> side = findSide(condition.part);
  if (side)
    padding.at(*side).push_back(condition);
  return side.has_value();
}

bool MaskStructure::readSegments(const Condition &condition) {
  Operation *op = condition.part.value.getDefiningOp();
  if (!(condition.negated ? isa<NeOp>(op) : isa<EqOp>(op)) ||
      !elementOf(op->getOperand(0)).isInteger() || findSide(condition.part))
    return false;
  Pair pair{skipViews(followOperand(condition.part, 0)),
            skipViews(followOperand(condition.part, 1))};
  if (findSide(pair[0]) == 1)
    std::swap(pair[0], pair[1]);
  if (findSide(pair[0]) != 0 || findSide(pair[1]) != 1)
    return false;
  segments.push_back(pair);
  return true;
}

bool MaskStructure::readWindow(const Condition &condition, bool &isCausal) {
  SmallVector<Linear, 2> bounds =
      readInequality(condition.part, condition.negated);
  for (Linear &bound : bounds) {
    auto &terms = bound.terms;
    int64_t width = -bound.offset.getConstant().value_or(1);
    if (terms.size() != 2 || width < 0 || width > widestWindow)
      return false;
    if (findSide(terms[0].first) == 1)
      std::swap(terms[0], terms[1]);
    Pair pair{terms[0].first, terms[1].first};
    auto isBatchIndex = [](const MaskPart &part) {
      return part == indexAlong(0);
    };
    if (findSide(pair[0]) != 0 || findSide(pair[1]) != 1 ||
        llvm::any_of(pair, isBatchIndex) || std::abs(terms[0].second) != 1 ||
        terms[1].second != -terms[0].second)
      return false;
    bool isRight = terms[1].second == 1;
    isCausal = bounds.size() == 1 && isRight && width == 0 && !pair[0].value &&
               !pair[1].value;
    if (positions.value_or(pair) != pair)
      return false;
    positions = pair;
    std::optional<int64_t> &side = isRight ? right : left;
    side = std::min(width, side.value_or(width));
  }
  return !bounds.empty();
}

bool MaskStructure::mayBlind() const {
  auto differs = [](const Pair &pair) {
    auto other = llvm::map_range(
        pair[0].dims, [](int dim) { return dim == queryDim ? keyDim : dim; });
    return pair[0].value != pair[1].value || !llvm::equal(other, pair[1].dims);
  };
  bool compares = positions || !segments.empty();
  return !padding[0].empty() || !padding[1].empty() ||
         (compares && scores[queryDim] != scores[keyDim]) ||
         (positions && differs(*positions)) || llvm::any_of(segments, differs);
}

SmallVector<Value> MaskStructure::buildSegments(Builder &builder) const {
  std::array<SmallVector<Value>, 2> columns;
  for (size_t side : {0, 1}) {
    Size length = scores[queryDim + side];
    columns.at(side).push_back(buildColumn(
        builder, positions ? positions->at(side) : MaskPart(), side, length));
    for (const Pair &pair : segments)
      columns.at(side).push_back(
          buildColumn(builder, pair.at(side), side, length));
  }
  for (size_t side : {0, 1}) {
    Value all;
    for (const auto &[part, negated] : padding.at(side)) {
      Value real = buildColumn(builder, part, side, 0);
      real = negated ? builder.map<NotOp>(real) : real;
      all = all ? builder.map<AndOp>(all, real) : real;
    }
    if (!all)
      continue;
    columns.at(side).push_back(all);
    columns.at(1 - side).push_back(builder.integer(1));
  }
  Size rows = 1;
  for (Value column : llvm::concat<Value>(columns[0], columns[1]))
    if (!shapeOf(column).empty() && shapeOf(column)[0] != 1)
      rows = scores[0];
  return {joinColumns(builder, columns[0], rows, scores[queryDim]),
          joinColumns(builder, columns[1], rows, scores[keyDim])};
}

void MaskStructure::applyTo(Operation *op) const {
  Builder builder(op);
  SmallVector<Value> masking;
  auto apply = [&](auto attention) {
    attention.getMaskingMutable().assign(masking);
    attention.setCausal(isAllKnown ? right == 0 : causal);
    attention.setWindowLeft(isAllKnown ? left : std::nullopt);
    attention.setWindowRight(isAllKnown && right != 0 ? right : std::nullopt);
  };
  if (!isAllKnown) {
    for (const auto &[part, negated] : conditions) {
      Value next = builder.reshape(part.value, part.getMaskShape());
      next = negated ? builder.map<NotOp>(next) : next;
      masking = {masking.empty() ? next : builder.map<AndOp>(masking[0], next)};
    }
  } else if (!segments.empty() || !padding[0].empty() || !padding[1].empty() ||
             (positions && ((*positions)[0].value || (*positions)[1].value)) ||
             (finite > 0 && mayBlind())) {
    masking = buildSegments(builder);
  }
  if (auto grad = dyn_cast<AttentionGradOp>(op))
    apply(grad);
  else
    apply(cast<AttentionOp>(op));
}

Value buildPlainSegments(Builder &builder, Size length) {
  return joinColumns(builder, {builder.iota({1, 1, length, 1}, 2)}, 1, length);
}

} // namespace dsx
