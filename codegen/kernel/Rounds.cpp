// Puts each value in the first round that can know it.

#include "codegen/kernel/Rounds.h"

using namespace mlir;

namespace dsx {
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
    place(argument, 0, steps(argument));
  for (Operation &op : fusion.getBody()->without_terminator()) {
    size_t round = 0;
    bool changes = steps(op.getResult(0));
    for (Value operand : op.getOperands()) {
      round = std::max(round, after.lookup(operand));
      changes |= changing.contains(operand);
    }
    if (!Domain::of(&op).reduced.empty()) {
      auto reduce = cast<ReduceOp>(op);
      rounds[round++].reductions.push_back(
          {reduce, chooseAccumulator(reduce, nest, longestInF32)});
      changes = false;
    }
    place(op.getResult(0), round, changes);
  }
  for (OpResult result : fusion->getOpResults()) {
    Round &round = rounds[after.lookup(getYielded(result))];
    (steps(result) || !nest.reduces() ? round.inside : round.outside)
        .push_back(result);
  }
  return rounds;
}

} // namespace dsx
