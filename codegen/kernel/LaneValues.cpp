// Loads, computes and stores a fusion's values.

#include "codegen/kernel/LaneValues.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

namespace dsx {

void LaneValues::setIndices(Value point,
                            ArrayRef<std::pair<size_t, Size>> counts) {
  for (auto [index, count] : llvm::reverse(counts)) {
    indices[index] = point;
    if (index == counts.front().first)
      break;
    // A count of zero leaves no points, so nothing divides by it.
    Value steps = function.valueOf(count);
    indices[index] = function.make<arith::RemUIOp>(point, steps);
    point = function.make<arith::DivUIOp>(point, steps);
  }
}

/// The index of the first lane's element of `tensor`.
Value LaneValues::offsetOf(Value tensor) {
  Value offset = function.valueOf(0);
  for (auto [index, stride] : llvm::zip(indices, nest.strides.at(tensor)))
    if (stride != 0)
      offset = function.make<arith::AddIOp>(
          offset,
          function.make<arith::MulIOp>(index, function.valueOf(stride)));
  return offset;
}

Value LaneValues::laneOffsetsOf(Value tensor) {
  Value stride = lanes.splat(function.valueOf(nest.strides.at(tensor)[last]));
  Value steps = function.make<arith::MulIOp>(lanes.laneNumbers(), stride);
  return function.make<arith::AddIOp>(lanes.splat(offsetOf(tensor)), steps);
}

/// One address, or a vector of them where lanes are not adjacent.
Value LaneValues::addressOf(Value tensor, Value start) {
  Size stride = nest.strides.at(tensor)[last];
  bool scattered = stride != 0 && stride != 1;
  return LLVM::GEPOp::create(
      builder, scattered ? lanes.vectorOf(start.getType()) : start.getType(),
      lanes.storedType(elementOf(tensor)), start,
      ValueRange(scattered ? laneOffsetsOf(tensor) : offsetOf(tensor)));
}

unsigned LaneValues::alignmentOf(Value tensor) const {
  int64_t bytes = typeOf(tensor).getElementBytes();
  if (nest.strides.at(tensor)[last] == 1)
    bytes = std::max(bytes, std::min(bytes * width, alignment));
  return static_cast<unsigned>(bytes);
}

Value LaneValues::load(Value tensor, Value start) {
  Type scalar = lanes.storedType(elementOf(tensor));
  VectorType type = lanes.vectorOf(scalar);
  Size stride = nest.strides.at(tensor)[last];
  Value address = addressOf(tensor, start);
  if (stride == 0)
    return lanes.splat(LLVM::LoadOp::create(builder, scalar, address));
  if (stride == 1 && !mask)
    return LLVM::LoadOp::create(builder, type, address, alignmentOf(tensor));
  Value zeros = arith::ConstantOp::create(builder, builder.getZeroAttr(type));
  if (stride == 1)
    return LLVM::MaskedLoadOp::create(builder, type, address, mask, zeros,
                                      alignmentOf(tensor));
  return LLVM::masked_gather::create(builder, type, address, activeLanes(),
                                     zeros, alignmentOf(tensor));
}

void LaneValues::store(Value tensor, Value start, Value value) {
  value = lanes.toMemory(value, elementOf(tensor));
  Size stride = nest.strides.at(tensor)[last];
  Value address = addressOf(tensor, start);
  if (stride == 0)
    LLVM::StoreOp::create(builder, lanes.extract(value, 0), address);
  else if (stride != 1)
    LLVM::masked_scatter::create(builder, value, address, activeLanes(),
                                 alignmentOf(tensor));
  else if (mask)
    LLVM::MaskedStoreOp::create(builder, value, address, mask,
                                alignmentOf(tensor));
  else
    LLVM::StoreOp::create(builder, value, address, alignmentOf(tensor));
}

Value LaneValues::emitConstant(ConstantOp op) {
  Type element = elementOf(op);
  if (auto real = dyn_cast<FloatAttr>(op.getValue()))
    return lanes.convert(lanes.real(real.getValueAsDouble(), real.getType()),
                         real.getType(), element);
  auto size = dyn_cast<SizeAttr>(op.getValue());
  Value number = function.valueOf(
      size ? size.getValue() : cast<IntegerAttr>(op.getValue()).getInt());
  return lanes.convert(lanes.splat(number), number.getType(), element);
}

Value LaneValues::emit(Value value) {
  Operation *op = value.getDefiningOp();
  if (!op)
    return lanes.fromMemory(load(value, function.getPointer(value)),
                            elementOf(value));
  if (auto take = dyn_cast<TakeOp>(op)) {
    Value row = lanes.extract(compute(take.getRows()), 0);
    return lanes.fromMemory(
        load(take.getTable(), findRow(take.getTable(), row)), elementOf(value));
  }
  if (auto constant = dyn_cast<ConstantOp>(op))
    return emitConstant(constant);
  if (isa<IotaOp>(op))
    return lanes.convert(laneOffsetsOf(value), builder.getI64Type(),
                         elementOf(value));
  if (auto random = dyn_cast<RandomOp>(op)) {
    Value stream = function.addScalar(random.getStreamAttr().getInt());
    return lanes.random(laneOffsetsOf(value), function.getSeed(), stream);
  }
  Values operands = llvm::map_to_vector(
      op->getOperands(), [&](Value operand) { return compute(operand); });
  if (auto hash = dyn_cast<HashOp>(op))
    return lanes.random(operands.front(), function.getSeed(),
                        function.addScalar(hash.getStreamAttr().getInt()));
  // A reduction that gets here runs over dimensions of size 1.
  return isa<ReduceOp>(op) ? operands.front() : lanes.apply(op, operands);
}

Value LaneValues::compute(Value value) {
  if (Value known = computed.lookup(value))
    return known;
  Value result = emit(value);
  return computed[value] = result;
}

void LaneValues::storeAll(ArrayRef<OpResult> results) {
  llvm::SaveAndRestore outside(computed);
  for (OpResult result : results)
    compute(getYielded(result));
  for (OpResult result : results)
    store(result, function.getPointer(result), compute(getYielded(result)));
}

Values LaneValues::startSums(const Round &round) {
  return llvm::map_to_vector(round.reductions, [&](const Reduction &reduction) {
    return lanes.neutral(reduction.getKind(), reduction.type);
  });
}

Values LaneValues::step(const Round &round, ValueRange sums) {
  llvm::SaveAndRestore outside(computed);
  bool skipsLanes = mask && nest.loops[last].reduced;
  Values next;
  for (auto [reduction, sum] : llvm::zip(round.reductions, sums)) {
    ReduceOp op = reduction.op;
    Value term =
        lanes.convert(compute(op.getInput()), elementOf(op), reduction.type);
    Value combined = lanes.combine(op.getKind(), reduction.type, sum, term);
    next.push_back(skipsLanes
                       ? arith::SelectOp::create(builder, mask, combined, sum)
                       : combined);
  }
  for (OpResult result : round.partials) {
    Value row = partialRows.at(result);
    Value term = compute(getYielded(result).getDefiningOp()->getOperand(0));
    store(result, row, function.make<arith::AddFOp>(load(result, row), term));
  }
  storeAll(round.inside);
  return next;
}

Value LaneValues::findRow(Value tensor, Value row) {
  Value start = function.getPointer(tensor);
  return LLVM::GEPOp::create(
      builder, start.getType(), lanes.storedType(elementOf(tensor)), start,
      ValueRange(function.make<arith::MulIOp>(
          row, function.valueOf(nest.rowStrides.at(tensor)))));
}

void LaneValues::clearPartials() {
  for (OpResult result : nest.partials)
    store(result, partialRows.at(result), lanes.real(0, elementOf(result)));
}

void LaneValues::storePartials(Value part) {
  for (OpResult result : nest.partials)
    store(result, findRow(result, part), load(result, partialRows.at(result)));
}

void LaneValues::finishSum(const Reduction &reduction, Value sum) {
  ReduceOp op = reduction.op;
  computed[op] = lanes.convert(sum, reduction.type, elementOf(op));
}

} // namespace dsx
