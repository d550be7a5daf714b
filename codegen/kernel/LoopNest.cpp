// Collapses a fusion's domain to as few loops as its strides allow, and plans
// the rounds that sweep them.

#include "codegen/kernel/LoopNest.h"

using namespace mlir;

namespace dsx {
namespace {

/// The strides of everything that a fusion indexes, by its own dimensions.
DenseMap<Value, Shape> collectStrides(FusionOp fusion, ArrayRef<Strided> inputs,
                                      ArrayRef<Strided> outputs) {
  DenseMap<Value, Shape> strides;
  for (auto [argument, view] :
       llvm::zip(fusion.getBody()->getArguments(), inputs))
    strides[argument] = view.strides;
  for (auto [result, view] : llvm::zip(fusion.getResults(), outputs))
    strides[result] = view.strides;
  for (RandomOp random : fusion.getOps<RandomOp>())
    strides[random] = denseStrides(shapeOf(random));
  for (IotaOp iota : fusion.getOps<IotaOp>()) {
    Shape &steps = strides[iota] = Shape(shapeOf(iota).size(), 0);
    steps[iota.getDim()] = shapeOf(iota)[iota.getDim()] == 1 ? 0 : 1;
  }
  return strides;
}

} // namespace

LoopNest::LoopNest(FusionOp fusion, ArrayRef<Strided> inputs,
                   ArrayRef<Strided> outputs)
    : isPinned(llvm::any_of(fusion.getOps<ReduceOp>(), isPinnedSum)) {
  Domain domain = getDomain(fusion);
  DenseMap<Value, Shape> byDim = collectStrides(fusion, inputs, outputs);
  for (OpResult result : fusion->getOpResults())
    if (getYielded(result).getDefiningOp<PartialSumsOp>())
      partials.push_back(result);
  SmallVector<Value> byRows(partials.begin(), partials.end());
  for (TakeOp take : fusion.getOps<TakeOp>())
    byRows.push_back(take.getTable());
  for (Value tensor : byRows)
    rowStrides.try_emplace(tensor, byDim[tensor].front());
  for (Value tensor : byRows)
    byDim[tensor] = {byDim[tensor].back()};
  for (auto &[value, steps] : byDim)
    steps.insert(steps.begin(), domain.shape.size() - steps.size(), 0);

  for (auto [dim, size] : llvm::enumerate(domain.shape)) {
    if (size == 1)
      continue;
    bool reduced =
        llvm::is_contained(domain.reduced, static_cast<int64_t>(dim));
    bool merges =
        !isPinned && !loops.empty() && loops.back().reduced == reduced;
    for (auto &[value, steps] : byDim)
      merges = merges && strides[value].back() == steps[dim] * size;
    if (merges)
      loops.back().size = loops.back().size * size;
    else
      loops.push_back({size, reduced});
    for (auto &[value, steps] : byDim) {
      strides[value].resize(loops.size());
      strides[value].back() = steps[dim];
    }
  }
  if (!loops.empty())
    return;
  loops.push_back({1, false});
  for (auto &[value, steps] : byDim)
    strides[value] = {0};
}

bool LoopNest::reduces() const {
  return llvm::any_of(loops, [](const Loop &loop) { return loop.reduced; });
}

SmallVector<size_t> LoopNest::getSwept() const {
  if (!reduces())
    return {loops.size() - 1};
  return llvm::filter_to_vector(llvm::seq(loops.size()), [&](size_t index) {
    return loops[index].reduced;
  });
}

// Puts each value in the first round that can know it.

namespace {

Type chooseAccumulator(ReduceOp op, const LoopNest &nest,
                       int64_t longestInF32) {
  Type element = elementOf(op);
  if (!isa<FloatType>(element) || element.isF64())
    return element;
  Size count = 1;
  for (size_t index : nest.getSwept())
    count = count * nest.loops[index].size;
  bool isLong = count.getConstant().value_or(INT64_MAX) > longestInF32;
  if (op.getKind() == "sum" && isLong)
    return Float64Type::get(op.getContext());
  return Float32Type::get(op.getContext());
}

} // namespace

Value getYielded(OpResult result) {
  return cast<FusionOp>(result.getOwner())
      .getBody()
      ->back()
      .getOperand(result.getResultNumber());
}

SmallVector<Round, 2> planRounds(FusionOp fusion, const LoopNest &nest,
                                 int64_t longestInF32) {
  SmallVector<size_t> swept = nest.getSwept();
  // Whether a tensor in memory, or an index, changes during a sweep.
  auto steps = [&](Value tensor) {
    auto strides = nest.strides.find(tensor);
    return strides != nest.strides.end() && llvm::any_of(swept, [&](size_t i) {
             return strides->second[i] != 0;
           });
  };
  SmallVector<Round, 2> rounds(1);
  // For each value, how many sweeps must finish before it is known.
  DenseMap<Value, size_t> after;
  DenseSet<Value> changing;
  auto place = [&](Value value, size_t round, bool changes) {
    rounds.resize(std::max(rounds.size(), round + 1));
    after[value] = round;
    if (changes)
      changing.insert(value);
    else
      rounds[round].steady.push_back(value);
  };
  for (Value argument : fusion.getBody()->getArguments())
    if (!nest.rowStrides.contains(argument))
      place(argument, 0, steps(argument));
  for (Operation &op : fusion.getBody()->without_terminator()) {
    size_t round = 0;
    bool changes = steps(isa<TakeOp>(op) ? op.getOperand(0) : op.getResult(0));
    for (Value operand : op.getOperands()) {
      round = std::max(round, after.lookup(operand));
      changes |= changing.contains(operand);
    }
    if (isa<PartialSumsOp>(op)) {
      changes = true;
    } else if (!Domain::of(&op).reduced.empty()) {
      auto reduce = cast<ReduceOp>(op);
      rounds[round++].reductions.push_back(
          {reduce, chooseAccumulator(reduce, nest, longestInF32)});
      changes = false;
    }
    place(op.getResult(0), round, changes);
  }
  for (OpResult result : fusion->getOpResults()) {
    Round &round = rounds[after.lookup(getYielded(result))];
    if (llvm::is_contained(nest.partials, result))
      round.partials.push_back(result);
    else
      (steps(result) || !nest.reduces() ? round.inside : round.outside)
          .push_back(result);
  }
  return rounds;
}

} // namespace dsx
