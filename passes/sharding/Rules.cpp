// Most ops are described as an einsum is: by factors, each of which is one
// dimension of some of the ports. A split passes along a factor. Only reshapes,
// and slices and concatenations of the split dimension, need more.

#include "passes/sharding/Rules.h"

#include "llvm/ADT/StringSwitch.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace dsx {
namespace {

// In place of a dimension: the port is whole, or a pending sum.
constexpr int64_t whole = -1, terms = -2;

struct Factor {
  /// For each port.
  SmallVector<int64_t> dims;
  /// Where ports differ in length, the factor's own. A step along it is then
  /// several elements, as a group of heads is.
  std::optional<Size> length = std::nullopt;
  /// The op needs to know its piece as one stretch, or one that is not empty.
  bool plain = false, filled = false;
};

using Factors = SmallVector<Factor>;

size_t countPorts(Operation *op) {
  return op->getNumOperands() + op->getNumResults();
}

/// The dimension of `tensor` that broadcasts to `dim` of a shape of `rank`.
int64_t align(Value tensor, int64_t dim, int64_t rank) {
  dim -= rank - typeOf(tensor).getRank();
  return dim < 0 || shapeOf(tensor)[dim] == 1 ? whole : dim;
}

Factors listElementwise(Operation *op) {
  Factors factors;
  int64_t rank = typeOf(op->getResult(0)).getRank();
  for (int64_t dim = 0; dim < rank; ++dim) {
    Factor &factor = factors.emplace_back();
    for (size_t port = 0; port < countPorts(op); ++port)
      factor.dims.push_back(align(getPort(op, port), dim, rank));
  }
  return factors;
}

/// For ports of one rank: each dimension that all have alike, but `excluded`.
Factors listOthers(Operation *op, ArrayRef<int64_t> excluded) {
  Factors factors;
  ArrayRef<Size> shape = shapeOf(op->getResult(0));
  for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    bool alike = llvm::all_of(llvm::seq(countPorts(op)), [&](size_t port) {
      ArrayRef<Size> other = shapeOf(getPort(op, port));
      return other.size() == shape.size() && other[dim] == shape[dim];
    });
    if (alike && !llvm::is_contained(excluded, dim))
      factors.push_back({SmallVector<int64_t>(countPorts(op), dim)});
  }
  return factors;
}

/// Puts `dim` before the results, if the op has its optional last operand.
Factor withOptional(Operation *op, Factor factor, int64_t dim) {
  if (factor.dims.size() < countPorts(op))
    factor.dims.insert(factor.dims.end() - op->getNumResults(), dim);
  return factor;
}

Factors list(TransposeOp op) {
  Factors factors;
  for (auto [to, from] : llvm::enumerate(op.getPermutation()))
    factors.push_back({{from, static_cast<int64_t>(to)}});
  return factors;
}

Factors list(ReduceOp op) {
  Factors factors = listOthers(op, op.getDims());
  if (op.getKind() == "sum" && !elementOf(op).isInteger(1))
    for (int64_t dim : op.getDims())
      factors.push_back({{dim, terms}});
  return factors;
}

Factors list(MatmulOp op) {
  int64_t rank = op.getType().getRank(), m = rank - 2, n = rank - 1;
  auto keep = [&](int64_t lhs, int64_t rhs, int64_t dim) {
    Value addend = op.getAddend();
    return withOptional(op, {{lhs, rhs, dim}},
                        addend ? align(addend, dim, rank) : whole);
  };
  Factors factors{keep(m, whole, m), keep(whole, n, n),
                  withOptional(op, {{n, m, terms}}, terms)};
  if (rank == 3)
    factors.push_back(keep(0, 0, 0));
  return factors;
}

Factors list(EmbeddingOp op) {
  int64_t last = op.getIndices().getType().getRank();
  Factors factors{{{1, whole, last}},
                  {.dims = {0, whole, terms}, .plain = true, .filled = true}};
  for (int64_t dim = 0; dim < last; ++dim)
    factors.push_back({{whole, dim, dim}});
  return factors;
}

Factors list(EmbeddingGradOp op) {
  int64_t last = op.getIndices().getType().getRank();
  Factors factors{
      withOptional(op, {{last, whole, 1}}, 1),
      withOptional(
          op, {.dims = {whole, whole, 0}, .plain = true, .filled = true}, 0)};
  for (int64_t dim = 0; dim < last; ++dim)
    factors.push_back(withOptional(op, {{dim, dim, terms}}, terms));
  return factors;
}

/// By sequences, and by groups of heads. Heads that all share one key are split
/// among themselves.
template <typename Op>
  requires llvm::is_one_of<Op, AttentionOp, AttentionGradOp>::value
Factors list(Op op) {
  Size groups = shapeOf(op.getKey())[1];
  Factors factors{{.dims = {}, .plain = true},
                  {.dims = {},
                   .length = groups == 1 ? std::nullopt : std::optional(groups),
                   .plain = true}};
  for (auto [dim, factor] : llvm::enumerate(factors)) {
    for (size_t port = 0; port < countPorts(op); ++port) {
      bool shared = shapeOf(getPort(op, port))[dim] == 1;
      int64_t otherwise = port < op->getNumOperands() ? whole : terms;
      factor.dims.push_back(shared ? otherwise : static_cast<int64_t>(dim));
    }
  }
  return factors;
}

/// The same for a scan, whose `states` are those ports that have no tokens.
template <typename Op>
Factors listScan(Op op, ArrayRef<size_t> states) {
  Size groups = shapeOf(op.getKey())[2];
  Factor rows{SmallVector<int64_t>(countPorts(op), 0)};
  Factor heads{.dims = {},
               .length = groups == 1 ? std::nullopt : std::optional(groups),
               .plain = true};
  for (size_t port = 0; port < countPorts(op); ++port) {
    int64_t dim = llvm::is_contained(states, port) ? 1 : 2;
    int64_t otherwise = port < op->getNumOperands() ? whole : terms;
    heads.dims.push_back(shapeOf(getPort(op, port))[dim] == 1 ? otherwise
                                                              : dim);
  }
  return {rows, heads};
}

Factors list(ScanOp op) { return listScan(op, {4, op->getNumOperands() + 1}); }

Factors list(ScanGradOp op) {
  return listScan(op, {1, op->getNumOperands() + 4});
}

Factors list(CausalConvOp op) {
  return {withOptional(op, {{0, whole, 0}}, 0),
          withOptional(op, {{2, 0, 2}}, whole)};
}

Factors list(CausalConvGradOp op) {
  return {withOptional(op, {{0, 0, whole, 0, terms}}, 0),
          withOptional(op, {{2, 2, 0, 2, 0}}, whole)};
}

/// Rows of NF4 are cut between the runs that have a scale.
Factors list(DequantizeOp op) {
  int64_t last = op.getType().getRank() - 1;
  Factors factors = listOthers(op, last);
  factors.push_back(
      op.isNf4() ? Factor{{last, last, last}, shapeOf(op.getScales()).back()}
                 : Factor{{last, whole, last}});
  return factors;
}

Factors list(CrossEntropyOp) {
  return {{{0, 0, 0, 0}}, {{1, whole, whole, whole}}};
}

Factors list(CrossEntropyGradOp) {
  return {{{0, 0, 0, 0, 0}}, {{whole, whole, 1, whole, 1}}};
}

// Where rows are split, each rank sorts its own, and uses its own counts.
Factors list(RouteOp) { return {{{0, 0, terms}}}; }

Factors list(GroupedMatmulOp) {
  return {
      {{0, whole, terms, 0}}, {{whole, 2, whole, 1}}, {{1, 1, whole, terms}}};
}

Factors list(GroupedMatmulGradOp) {
  return {
      {{0, 0, terms, terms}}, {{1, whole, whole, 1}}, {{whole, 1, whole, 2}}};
}

Factors list(AtenOp op) {
  if (op.getEffectsAttr() || op.getNumResults() == 0)
    return {};
  if (op.getElementwise())
    return listElementwise(op);
  if (ArrayAttr given = op.getFactorsAttr()) {
    Factors factors;
    for (auto dims : given.getAsRange<DenseI64ArrayAttr>())
      factors.push_back({llvm::to_vector(dims.asArrayRef())});
    return factors;
  }
  // These work along the dimension that one of their arguments names.
  size_t position =
      llvm::StringSwitch<size_t>(op.getOp().split('.').first.rtrim('_'))
          .Cases({"aten::gather", "aten::scatter", "aten::scatter_add"}, 1)
          .Cases(
              {"aten::cumsum", "aten::cumprod", "aten::argmax", "aten::argmin"},
              1)
          .Cases({"aten::max", "aten::min"}, 1)
          .Case("aten::topk", 2)
          .Default(op.getArgs().size());
  auto dim = position < op.getArgs().size()
                 ? dyn_cast<IntegerAttr>(op.getArgs()[position])
                 : nullptr;
  if (!dim)
    return {};
  int64_t rank = typeOf(op.getOperand(0)).getRank();
  return listOthers(op, {dim.getInt(), dim.getInt() + rank});
}

/// Along another axis: any dimension that it leaves alone, and the repeats of
/// those that it splits.
Factors list(ReshardOp op) {
  Factors factors;
  SmallVector<int64_t> excluded;
  for (SplitAttr split : {op.getFromAttr(), op.getToAttr()}) {
    if (!split)
      continue;
    excluded.push_back(split.getDim());
    factors.push_back({{split.getDim(), split.getDim()}, split.getRepeats()});
  }
  factors.append(listOthers(op, excluded));
  return factors;
}

Factors listFactors(Operation *op) {
  if (op->hasTrait<trait::Elementwise>() ||
      isa<BroadcastOp, PinOp, ConstantOp>(op))
    return listElementwise(op);
  return llvm::TypeSwitch<Operation *, Factors>(op)
      .Case<TransposeOp, ReduceOp, MatmulOp, EmbeddingOp, EmbeddingGradOp,
            AttentionOp, AttentionGradOp, CrossEntropyOp, CrossEntropyGradOp,
            RouteOp, GroupedMatmulOp, GroupedMatmulGradOp, AtenOp, ReshardOp,
            ScanOp, ScanGradOp, CausalConvOp, CausalConvGradOp, DequantizeOp>(
          [](auto known) { return list(known); })
      .Case<SliceOp, ConcatOp, IotaOp>([](auto along) {
        return listOthers(along, along.getDimAttr().getInt());
      })
      .Case<DispatchOp, CombineOp>(
          [](Operation *) { return Factors{{{0, 0, 0}}, {{1, whole, 1}}}; })
      .Case([](RotateOp rotate) { return listOthers(rotate, {}); })
      .Case([](ReachedOp reached) {
        Factors factors = listElementwise(reached);
        for (Factor &factor : factors)
          std::fill(factor.dims.begin() + 1, factor.dims.end() - 1, whole);
        return factors;
      })
      .Default(Factors());
}

/// The same split of `dim`, with granules `times / over` as long.
SplitAttr rescale(SplitAttr split, int64_t dim, Size times, Size over,
                  Size repeats) {
  SmallVector<Segment> segments(split.getSegments());
  for (Segment &segment : segments) {
    std::optional<Size> granule = divideExactly(segment.granule * times, over);
    if (!granule)
      return nullptr;
    segment.granule = *granule;
  }
  return SplitAttr::make(split.getMeshAxis(), dim, segments, repeats);
}

std::optional<OpSharding> follow(Operation *op, const Factor &factor,
                                 size_t port, SplitAttr split) {
  auto getStep = [&](size_t each) {
    Size size = shapeOf(getPort(op, each))[factor.dims[each]];
    return divideExactly(size, factor.length.value_or(size)).value_or(0);
  };
  SplitAttr own = rescale(split, 0, 1, getStep(port), split.getRepeats());
  if (!own || (factor.plain && !own.isPlain()))
    return std::nullopt;
  Size last = own.getStretches(own.getRanks() - 1).front().length;
  if (factor.filled && last.getConstant().value_or(0) == 0)
    return std::nullopt;
  OpSharding sharding;
  for (auto [each, dim] : llvm::enumerate(factor.dims))
    sharding.ports.push_back(
        dim < 0 ? TensorSharding{nullptr, dim == terms}
                : TensorSharding{
                      rescale(own, dim, getStep(each), 1, own.getRepeats())});
  return sharding;
}

/// The split that gives a rank the same elements under another shape.
SplitAttr reshapeSplit(SplitAttr split, ArrayRef<Size> from,
                       ArrayRef<Size> to) {
  Size before = product(from.take_front(split.getDim())) * split.getRepeats();
  Size after = product(from.drop_front(split.getDim() + 1));
  for (int64_t dim = 0; dim < std::ssize(to); ++dim) {
    std::optional<Size> repeats =
        divideExactly(before, product(to.take_front(dim)));
    if (to[dim] == 1 || !repeats)
      continue;
    SplitAttr moved =
        rescale(split, dim, after, product(to.drop_front(dim + 1)), *repeats);
    if (moved && ArrayRef(moved.getWhole(to)) == to)
      return moved;
  }
  return nullptr;
}

/// The split of a stretch of the dimension, if that is whole segments.
SplitAttr takeSegments(SplitAttr split, Stretch stretch) {
  SmallVector<Segment> taken;
  Size at = 0;
  for (const Segment &segment : unrollSegments(split)) {
    if (at == stretch.start || !taken.empty())
      taken.push_back(segment);
    at = at + segment.count * segment.granule;
    if (at == stretch.start + stretch.length && !taken.empty())
      return SplitAttr::make(split.getMeshAxis(), split.getDim(), taken);
  }
  return nullptr;
}

/// The sharding of these splits, unless one is null.
std::optional<OpSharding> makeOpSharding(ArrayRef<SplitAttr> splits) {
  if (llvm::is_contained(splits, SplitAttr()))
    return std::nullopt;
  return OpSharding{llvm::map_to_vector(
      splits, [](SplitAttr s) { return TensorSharding{s}; })};
}

std::optional<OpSharding> splitConcat(ConcatOp op, SplitAttr split) {
  SmallVector<SplitAttr> splits;
  Size start = 0;
  for (Value input : op.getInputs()) {
    Size length = shapeOf(input)[op.getDim()];
    splits.push_back(takeSegments(split, {start, length}));
    start = start + length;
  }
  splits.push_back(split);
  return makeOpSharding(splits);
}

} // namespace

Value getPort(Operation *op, size_t port) {
  if (port < op->getNumOperands())
    return op->getOperand(port);
  return op->getResult(port - op->getNumOperands());
}

SmallVector<Segment> unrollSegments(SplitAttr split) {
  constexpr int64_t mostRepeats = 16;
  int64_t repeats = split.getRepeats().getConstant().value_or(0);
  SmallVector<Segment> segments;
  for (int64_t turn = 0; turn < repeats && repeats <= mostRepeats; ++turn)
    llvm::append_range(segments, split.getSegments());
  return segments;
}

std::optional<OpSharding> findOpSharding(Operation *op, size_t port,
                                         SplitAttr split) {
  int64_t dim = split.getDim();
  if (isa<ReshapeOp>(op)) {
    SplitAttr other = reshapeSplit(split, shapeOf(getPort(op, port)),
                                   shapeOf(getPort(op, 1 - port)));
    return port == 0 ? makeOpSharding({split, other})
                     : makeOpSharding({other, split});
  }
  if (auto slice = dyn_cast<SliceOp>(op);
      slice && port == 0 && slice.getDimAttr().getInt() == dim)
    return makeOpSharding(
        {split, takeSegments(split, {slice.getStart().getValue(),
                                     shapeOf(slice)[dim]})});
  if (auto concat = dyn_cast<ConcatOp>(op); concat &&
                                            port == op->getNumOperands() &&
                                            concat.getDimAttr().getInt() == dim)
    return splitConcat(concat, split);
  for (const Factor &factor : listFactors(op))
    if (factor.dims[port] == dim)
      return follow(op, factor, port, split);
  return std::nullopt;
}

bool keepsTerms(Operation *op, function_ref<bool(Value)> isTerm) {
  auto count = llvm::count_if(op->getOperands(), isTerm);
  if (count == 0 || op->getNumResults() != 1 ||
      !isa<FloatType>(elementOf(op->getResult(0))))
    return false;
  Value first = op->getOperand(0);
  if (op->hasTrait<trait::View>() ||
      isa<AddOp, SubOp, NegOp, ConcatOp, ReshardOp>(op))
    return count == op->getNumOperands();
  if (auto reduce = dyn_cast<ReduceOp>(op))
    return reduce.getKind() == "sum";
  if (isa<ReachedOp, CombineOp>(op))
    return isTerm(first);
  if (isa<CastOp>(op))
    return isa<FloatType>(elementOf(first));
  // A product that broadcasts would leave more to add up.
  Value term = isTerm(first) ? first : op->getOperands().back();
  return count == 1 && shapeOf(term) == shapeOf(op->getResult(0)) &&
         (isa<MulOp>(op) || (isa<DivOp>(op) && term == first));
}

} // namespace dsx
