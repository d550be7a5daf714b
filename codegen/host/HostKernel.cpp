// The loops of a host kernel. Vectors always run along the last loop.
//
// A kernel takes a range of work items, and sweeps over each:
//   - without reductions, an item is a stretch of the last loop;
//   - if the last loop is reduced, it is one row, and lanes combine at the end;
//   - otherwise it is one vector of columns, swept down the reduced loops.
// A reduction that needs another's result gets a later sweep, which computes
// its elementwise operands again: they come from cache, and need no scratch
// memory.

#include "codegen/host/HostKernel.h"

#include "codegen/kernel/LaneOps.h"
#include "codegen/kernel/LoopNest.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

namespace dsx {
namespace {

/// The elements in an item of a kernel without reductions.
constexpr int64_t stretch = 4096;

int64_t chooseWidth(const LoopNest &nest) {
  bool columns = !nest.loops.back().reduced &&
                 llvm::any_of(nest.loops, [](auto l) { return l.reduced; });
  // Two AVX2 registers of f32 hide latency. Columns take two cache lines.
  int64_t widest = columns ? 32 : 16;
  int64_t size = nest.loops.back().size.getConstant().value_or(widest);
  return static_cast<int64_t>(
      llvm::PowerOf2Ceil(std::clamp<int64_t>(size, 1, widest)));
}

class HostKernel {
public:
  HostKernel(ModuleOp module, FusionOp fusion, const LoopNest &nest)
      : fusion(fusion), nest(nest), last(nest.loops.size() - 1),
        width(chooseWidth(nest)), builder(ImplicitLocOpBuilder::atBlockEnd(
                                      module.getLoc(), module.getBody())),
        lanes(builder, width), indices(nest.loops.size()) {
    for (auto [index, loop] : llvm::enumerate(nest.loops))
      if (loop.reduced)
        swept.push_back(index);
    reduces = !swept.empty();
    if (!reduces)
      swept.push_back(last);
  }

  KernelCall build() {
    Type i64 = builder.getI64Type();
    auto function = LLVM::LLVMFuncOp::create(
        builder, "kernel",
        LLVM::LLVMFunctionType::get(
            LLVM::LLVMVoidType::get(builder.getContext()),
            {pointerType(), pointerType(), i64, i64, i64}));
    entry = function.addEntryBlock(builder);
    builder.setInsertionPointToStart(entry);
    for (Value tensor : llvm::concat<Value>(fusion.getBody()->getArguments(),
                                            fusion.getResults())) {
      Value pointer = loadArgument(0, pointerType(), pointers.size());
      pointers[tensor] = pointer;
    }
    loop(entry->getArgument(3), entry->getArgument(4), 1, {},
         [&](Value item, ValueRange) {
           emitItem(item);
           return Values();
         });
    LLVM::ReturnOp::create(builder, ValueRange());
    return std::move(call);
  }

private:
  using Values = SmallVector<Value>;
  using Body = llvm::function_ref<Values(ValueRange carried)>;

  Type pointerType() {
    return LLVM::LLVMPointerType::get(builder.getContext());
  }

  Value loadArgument(unsigned array, Type type, size_t index) {
    Value address = LLVM::GEPOp::create(
        builder, pointerType(), type, entry->getArgument(array),
        ArrayRef<LLVM::GEPArg>(static_cast<int32_t>(index)));
    return LLVM::LoadOp::create(builder, type, address);
  }

  /// Passes `size` at run time, even if it is a constant.
  Value addScalar(Size size) {
    OpBuilder::InsertionGuard guard(builder);
    builder.setInsertionPointToStart(entry);
    call.scalars.push_back(size);
    return loadArgument(1, builder.getI64Type(), call.scalars.size() - 1);
  }

  Value valueOf(Size size) {
    if (std::optional<int64_t> constant = size.getConstant())
      return arith::ConstantIntOp::create(builder, *constant, 64);
    for (auto [known, value] : scalars)
      if (known == size)
        return value;
    return scalars.emplace_back(size, addScalar(size)).second;
  }

  template <typename Op>
  Value make(Value lhs, Value rhs) {
    return Op::create(builder, lhs, rhs);
  }

  Values loop(Value begin, Value end, int64_t step, ValueRange carried,
              llvm::function_ref<Values(Value, ValueRange)> body) {
    auto op =
        scf::ForOp::create(builder, begin, end, valueOf(step), carried,
                           [](OpBuilder &, Location, Value, ValueRange) {});
    OpBuilder::InsertionGuard guard(builder);
    builder.setInsertionPointToEnd(op.getBody());
    scf::YieldOp::create(builder,
                         body(op.getInductionVar(), op.getRegionIterArgs()));
    return op.getResults();
  }

  // Where the kernel is: an index for each loop, and which lanes are in range.

  bool hasTail() const {
    return Size::apply(Size::Kind::Mod, nest.loops[last].size, width) != 0;
  }

  Value maskUpTo(Value end) {
    Value left = lanes.splat(make<arith::SubIOp>(end, indices[last]));
    return arith::CmpIOp::create(builder, arith::CmpIPredicate::slt,
                                 lanes.laneNumbers(), left);
  }

  void emitItem(Value item) {
    int64_t step = reduces ? width : stretch;
    SmallVector<std::pair<size_t, Size>> counts;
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
    for (auto [index, count] : llvm::reverse(counts)) {
      indices[index] = item;
      if (index == counts.front().first)
        break;
      // A count of zero leaves no items, so nothing divides by it.
      indices[index] = make<arith::RemUIOp>(item, valueOf(count));
      item = make<arith::DivUIOp>(item, valueOf(count));
    }

    sweepBegin = valueOf(0);
    sweepEnd = valueOf(nest.loops[last].size);
    if (!nest.loops[last].reduced) {
      sweepBegin = indices[last] =
          make<arith::MulIOp>(indices[last], valueOf(step));
      if (reduces && hasTail())
        mask = maskUpTo(sweepEnd);
      sweepEnd = make<arith::MinSIOp>(
          sweepEnd, make<arith::AddIOp>(sweepBegin, valueOf(step)));
    }
    emitSweeps();
  }

  /// Runs `body` at each point of the swept loops from `depth` inwards.
  Values sweep(ValueRange carried, Body body, size_t depth = 0) {
    if (depth == swept.size()) {
      DenseMap<Value, Value> outside = computed;
      Values results = body(carried);
      computed = std::move(outside);
      return results;
    }
    size_t index = swept[depth];
    auto run = [&](Value begin, Value end, ValueRange start, bool masked) {
      return loop(begin, end, index == last ? width : 1, start,
                  [&](Value position, ValueRange state) {
                    llvm::SaveAndRestore at(indices[index], position);
                    llvm::SaveAndRestore in(mask,
                                            masked ? maskUpTo(end) : mask);
                    return sweep(state, body, depth + 1);
                  });
    };
    if (index != last)
      return run(valueOf(0), valueOf(nest.loops[index].size), carried, false);
    if (!hasTail())
      return run(sweepBegin, sweepEnd, carried, false);
    Value whole = make<arith::AndIOp>(sweepEnd, valueOf(-width));
    return run(whole, sweepEnd, run(sweepBegin, whole, carried, false), true);
  }

  // Memory.

  /// The index of the first lane's element of `tensor`.
  Value offsetOf(Value tensor) {
    Value offset = valueOf(0);
    for (auto [index, stride] : llvm::zip(indices, nest.strides.at(tensor)))
      if (stride != 0)
        offset = make<arith::AddIOp>(
            offset, make<arith::MulIOp>(index, valueOf(stride)));
    return offset;
  }

  Value laneOffsetsOf(Value tensor) {
    Value stride = lanes.splat(valueOf(nest.strides.at(tensor)[last]));
    Value steps = make<arith::MulIOp>(lanes.laneNumbers(), stride);
    return make<arith::AddIOp>(lanes.splat(offsetOf(tensor)), steps);
  }

  /// One address, or a vector of them where lanes are not adjacent.
  Value addressOf(Value tensor) {
    Size stride = nest.strides.at(tensor)[last];
    bool scattered = stride != 0 && stride != 1;
    return LLVM::GEPOp::create(
        builder, scattered ? lanes.vectorOf(pointerType()) : pointerType(),
        lanes.storedType(elementOf(tensor)), pointers.at(tensor),
        ValueRange(scattered ? laneOffsetsOf(tensor) : offsetOf(tensor)));
  }

  Value activeLanes() { return mask ? mask : lanes.integer(1, 1); }

  Value load(Value tensor) {
    Type scalar = lanes.storedType(elementOf(tensor));
    VectorType type = lanes.vectorOf(scalar);
    auto alignment = static_cast<unsigned>(typeOf(tensor).getElementBytes());
    Size stride = nest.strides.at(tensor)[last];
    Value address = addressOf(tensor);
    if (stride == 0)
      return lanes.splat(LLVM::LoadOp::create(builder, scalar, address));
    if (stride == 1 && !mask)
      return LLVM::LoadOp::create(builder, type, address, alignment);
    Value zeros = arith::ConstantOp::create(builder, builder.getZeroAttr(type));
    if (stride == 1)
      return LLVM::MaskedLoadOp::create(builder, type, address, mask, zeros,
                                        alignment);
    return LLVM::masked_gather::create(builder, type, address, activeLanes(),
                                       zeros, alignment);
  }

  void store(Value tensor, Value value) {
    value = lanes.toMemory(value, elementOf(tensor));
    auto alignment = static_cast<unsigned>(typeOf(tensor).getElementBytes());
    Size stride = nest.strides.at(tensor)[last];
    Value address = addressOf(tensor);
    if (stride == 0)
      LLVM::StoreOp::create(
          builder, vector::ExtractOp::create(builder, value, 0), address);
    else if (stride != 1)
      LLVM::masked_scatter::create(builder, value, address, activeLanes(),
                                   alignment);
    else if (mask)
      LLVM::MaskedStoreOp::create(builder, value, address, mask, alignment);
    else
      LLVM::StoreOp::create(builder, value, address, alignment);
  }

  // Values.

  Value emitConstant(ConstantOp op) {
    Type element = elementOf(op);
    if (auto real = dyn_cast<FloatAttr>(op.getValue()))
      return lanes.convert(lanes.real(real.getValueAsDouble(), real.getType()),
                           real.getType(), element);
    auto size = dyn_cast<SizeAttr>(op.getValue());
    Value number = valueOf(size ? size.getValue()
                                : cast<IntegerAttr>(op.getValue()).getInt());
    return lanes.convert(lanes.splat(number), number.getType(), element);
  }

  Value emit(Value value) {
    Operation *op = value.getDefiningOp();
    if (!op)
      return lanes.fromMemory(load(value), elementOf(value));
    if (auto constant = dyn_cast<ConstantOp>(op))
      return emitConstant(constant);
    if (isa<IotaOp>(op))
      return lanes.convert(laneOffsetsOf(value), builder.getI64Type(),
                           elementOf(value));
    if (auto random = dyn_cast<RandomOp>(op))
      return lanes.random(laneOffsetsOf(value), entry->getArgument(2),
                          addScalar(random.getStreamAttr().getInt()));
    Values operands = llvm::map_to_vector(
        op->getOperands(), [&](Value operand) { return compute(operand); });
    // A reduction that gets here runs over dimensions of size 1.
    return isa<ReduceOp>(op) ? operands.front() : lanes.apply(op, operands);
  }

  Value compute(Value value) {
    if (Value known = computed.lookup(value))
      return known;
    Value result = emit(value);
    return computed[value] = result;
  }

  /// Whether a tensor in memory, or an index, changes during a sweep.
  bool stepsInSweep(Value tensor) const {
    auto strides = nest.strides.find(tensor);
    return strides != nest.strides.end() && llvm::any_of(swept, [&](size_t i) {
             return strides->second[i] != 0;
           });
  }

  /// Long sums, such as a gradient's norm, would lose digits in f32.
  Type accumulatorType(ReduceOp op) {
    constexpr int64_t longestInF32 = 1 << 14;
    Type element = elementOf(op);
    if (!isa<FloatType>(element) || element.isF64())
      return element;
    Size count = 1;
    for (size_t index : swept)
      count = count * nest.loops[index].size;
    bool isLong = count.getConstant().value_or(INT64_MAX) > longestInF32;
    return op.getKind() == "sum" && isLong ? Type(builder.getF64Type())
                                           : builder.getF32Type();
  }

  /// One sweep, which finishes `reductions` and writes `results`.
  void emitSweep(ArrayRef<ReduceOp> reductions, ArrayRef<OpResult> results) {
    bool acrossLanes = nest.loops[last].reduced;
    Values sums = llvm::map_to_vector(reductions, [&](ReduceOp op) {
      return lanes.neutral(op.getKind(), accumulatorType(op));
    });
    sums = sweep(sums, [&](ValueRange carried) {
      Values next;
      for (auto [index, sum] : llvm::enumerate(carried)) {
        ReduceOp op = reductions[index];
        Type type = accumulatorType(op);
        Value term = lanes.convert(compute(op.getInput()), elementOf(op), type);
        Value combined = lanes.combine(op.getKind(), type, sum, term);
        next.push_back(mask && acrossLanes ? arith::SelectOp::create(
                                                 builder, mask, combined, sum)
                                           : combined);
      }
      storeAll(results);
      return next;
    });
    for (auto [index, sum] : llvm::enumerate(sums)) {
      ReduceOp op = reductions[index];
      Type type = accumulatorType(op);
      if (acrossLanes)
        sum = lanes.combineLanes(op.getKind(), type, sum);
      computed[op] = lanes.convert(sum, type, elementOf(op));
    }
  }

  Value yielded(OpResult result) {
    return fusion.getBody()->back().getOperand(result.getResultNumber());
  }

  /// All loads come before any store, so a result may overwrite an operand.
  void storeAll(ArrayRef<OpResult> results) {
    for (OpResult result : results)
      compute(yielded(result));
    for (OpResult result : results)
      store(result, compute(yielded(result)));
  }

  void emitSweeps() {
    // For each value, how many sweeps must finish before it is known.
    DenseMap<Value, int> after;
    // Those that stay the same during a sweep, and are computed outside it.
    SmallVector<Value> steady;
    SmallVector<ReduceOp> reductions;
    for (Value argument : fusion.getBody()->getArguments())
      if (!stepsInSweep(argument))
        steady.push_back(argument);
    for (Operation &op : fusion.getBody()->without_terminator()) {
      Value result = op.getResult(0);
      int sweeps = 0;
      bool changes = stepsInSweep(result);
      for (Value operand : op.getOperands()) {
        sweeps = std::max(sweeps, after.lookup(operand));
        changes |= !llvm::is_contained(steady, operand);
      }
      bool sums = !Domain::of(&op).reduced.empty();
      if (sums)
        reductions.push_back(cast<ReduceOp>(op));
      after[result] = sweeps + (sums ? 1 : 0);
      if (sums || !changes)
        steady.push_back(result);
    }

    int rounds = 0;
    for (auto [value, sweeps] : after)
      rounds = std::max(rounds, sweeps + 1);
    for (int round = 0; round < rounds; ++round) {
      for (Value value : steady)
        if (after.lookup(value) == round)
          compute(value);
      SmallVector<OpResult> inside, outside;
      for (OpResult result : fusion->getOpResults())
        if (after.lookup(yielded(result)) == round)
          (stepsInSweep(result) || !reduces ? inside : outside)
              .push_back(result);
      storeAll(outside);
      auto due = llvm::filter_to_vector(reductions, [&](ReduceOp op) {
        return after.lookup(op) == round + 1;
      });
      if (!due.empty() || !inside.empty())
        emitSweep(due, inside);
    }
  }

  FusionOp fusion;
  const LoopNest &nest;
  size_t last;
  int64_t width;
  ImplicitLocOpBuilder builder;
  LaneOps lanes;
  KernelCall call;
  /// The loops that a sweep runs over.
  SmallVector<size_t> swept;
  bool reduces = false;

  Block *entry = nullptr;
  DenseMap<Value, Value> pointers;
  SmallVector<std::pair<Size, Value>> scalars;
  Values indices;
  /// The item's range of the last loop.
  Value sweepBegin, sweepEnd;
  /// Null while all lanes are in range.
  Value mask;
  /// The vectors that hold the fusion's values at the current point.
  DenseMap<Value, Value> computed;
};

} // namespace

KernelCall buildHostKernel(ModuleOp module, FusionOp fusion,
                           ArrayRef<Strided> inputs,
                           ArrayRef<Strided> outputs) {
  LoopNest nest(fusion, inputs, outputs);
  return HostKernel(module, fusion, nest).build();
}

} // namespace dsx
