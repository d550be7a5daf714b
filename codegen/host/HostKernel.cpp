// The loops of a host kernel. Vectors always run along the last loop.
//
// A kernel takes a range of work items, and sweeps over each:
//   - without reductions, an item is a stretch of the last loop;
//   - if the last loop is reduced, it is one row, and lanes combine at the end;
//   - otherwise it is one vector of columns, swept down the reduced loops.
// With partial sums, an item is one of those, and all the rows that it covers.

#include "codegen/host/HostTarget.h"
#include "codegen/kernel/LaneValues.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

namespace dsx {
namespace {

/// The elements in an item of a kernel without reductions.
constexpr int64_t stretch = 4096;
/// Longer sums, such as a gradient's norm, would lose digits in f32.
constexpr int64_t longestInF32 = 1 << 14;

int64_t chooseWidth(const LoopNest &nest) {
  bool columns = !nest.loops.back().reduced && nest.reduces();
  // Two AVX2 registers of f32 hide latency. Columns take two cache lines.
  int64_t widest = columns ? 32 : 16;
  int64_t size = nest.loops.back().size.getConstant().value_or(widest);
  return static_cast<int64_t>(
      llvm::PowerOf2Ceil(std::clamp<int64_t>(size, 1, widest)));
}

class HostKernel : KernelFunction {
public:
  HostKernel(FusionOp fusion, const LoopNest &nest)
      : KernelFunction(fusion, /*hasScratch=*/false, /*ranges=*/2), nest(nest),
        rounds(planRounds(fusion, nest, longestInF32)), swept(nest.getSwept()),
        last(nest.loops.size() - 1), width(chooseWidth(nest)),
        values(*this, nest, width, /*alignment=*/1) {}

  Kernel build() {
    if (nest.partials.empty())
      emitItems(getRange(0), getRange(1));
    else
      emitParts();
    Kernel result = finish();
    packArguments(result);
    return result;
  }

private:
  void emitItems(Value begin, Value end) {
    loop(begin, end, 1, {}, [&](Value item, ValueRange) {
      locate(item);
      for (const Round &round : rounds)
        emitRound(round);
      return Values();
    });
  }

  void emitParts() {
    Size parts = shapeOf(nest.partials.front())[0], rows = 1;
    for (const LoopNest::Loop &each : llvm::drop_end(nest.loops))
      rows = rows * each.size;
    Size divisor = Size::apply(Size::Kind::Max, parts, 1);
    Size rowsInPart =
        Size::apply(Size::Kind::FloorDiv, rows + divisor - 1, divisor);
    loop(getRange(0), getRange(1), 1, {}, [&](Value part, ValueRange) {
      for (OpResult result : nest.partials) {
        Value row = values.partialRows[result] = values.findRow(result, part);
        LLVM::MemsetOp::create(
            builder, row, arith::ConstantIntOp::create(builder, 0, 8),
            valueOf(nest.loops[last].size * typeOf(result).getElementBytes()),
            /*isVolatile=*/false);
      }
      Value first = make<arith::MulIOp>(part, valueOf(rowsInPart));
      emitItems(first, make<arith::MinSIOp>(
                           make<arith::AddIOp>(first, valueOf(rowsInPart)),
                           valueOf(rows)));
      return Values();
    });
    kernel.call.work = parts;
    kernel.call.itemSize = kernel.call.itemSize * rowsInPart;
  }

  bool hasTail() const {
    return Size::apply(Size::Kind::Mod, nest.loops[last].size, width) != 0;
  }

  Value maskUpTo(Value end) {
    Value left =
        values.lanes.splat(make<arith::SubIOp>(end, values.indices[last]));
    return arith::CmpIOp::create(builder, arith::CmpIPredicate::slt,
                                 values.lanes.laneNumbers(), left);
  }

  /// Finds the item's index in each loop, and its range of the last.
  void locate(Value item) {
    int64_t step = nest.reduces() ? width : stretch;
    SmallVector<std::pair<size_t, Size>> counts;
    KernelCall &call = kernel.call;
    call.work = call.itemSize = 1;
    for (auto [index, loop] : llvm::enumerate(nest.loops)) {
      Size covered = 1;
      if (loop.reduced)
        covered = loop.size;
      else if (index == last)
        covered = Size::apply(Size::Kind::Min, loop.size, step);
      call.itemSize = call.itemSize * covered;
      if (loop.reduced)
        continue;
      counts.emplace_back(index,
                          index == last ? ceilDiv(loop.size, step) : loop.size);
      call.work = call.work * counts.back().second;
    }
    values.setIndices(item, counts);

    sweepBegin = valueOf(0);
    sweepEnd = valueOf(nest.loops[last].size);
    if (!nest.loops[last].reduced) {
      sweepBegin = values.indices[last] =
          make<arith::MulIOp>(values.indices[last], valueOf(step));
      if (nest.reduces() && hasTail())
        values.mask = maskUpTo(sweepEnd);
      sweepEnd = make<arith::MinSIOp>(
          sweepEnd, make<arith::AddIOp>(sweepBegin, valueOf(step)));
    }
  }

  /// Takes a step at each point of the swept loops from `depth` inwards.
  Values sweep(const Round &round, ValueRange sums, size_t depth = 0) {
    if (depth == swept.size())
      return values.step(round, sums);
    size_t index = swept[depth];
    auto run = [&](Value begin, Value end, ValueRange start, bool masked) {
      return loop(begin, end, index == last ? width : 1, start,
                  [&](Value position, ValueRange state) {
                    llvm::SaveAndRestore at(values.indices[index], position);
                    llvm::SaveAndRestore in(values.mask, masked ? maskUpTo(end)
                                                                : values.mask);
                    return sweep(round, state, depth + 1);
                  });
    };
    if (index != last)
      return run(valueOf(0), valueOf(nest.loops[index].size), sums, false);
    if (!hasTail())
      return run(sweepBegin, sweepEnd, sums, false);
    Value whole = make<arith::AndIOp>(sweepEnd, valueOf(-width));
    return run(whole, sweepEnd, run(sweepBegin, whole, sums, false), true);
  }

  void emitRound(const Round &round) {
    for (Value value : round.steady)
      values.compute(value);
    values.storeAll(round.outside);
    if (!round.sweeps())
      return;
    Values sums = sweep(round, values.startSums(round));
    for (auto [reduction, sum] : llvm::zip(round.reductions, sums)) {
      if (nest.loops[last].reduced)
        sum =
            values.lanes.combineLanes(reduction.getKind(), reduction.type, sum);
      values.finishSum(reduction, sum);
    }
  }

  const LoopNest &nest;
  SmallVector<Round, 2> rounds;
  SmallVector<size_t> swept;
  size_t last;
  int64_t width;
  LaneValues values;
  /// The item's range of the last loop.
  Value sweepBegin, sweepEnd;
};

} // namespace

Kernel buildHostKernel(FusionOp fusion, const LoopNest &nest) {
  return HostKernel(fusion, nest).build();
}

} // namespace dsx
