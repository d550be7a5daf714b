// A flood: the first split that reaches an op, and that its rule allows, stays.

#include "passes/sharding/Propagation.h"

#include <map>

using namespace mlir;

namespace dsx {

static bool isCheap(Operation *op) {
  // An outer product sums nothing. Rotary embeddings get their angles so.
  if (auto matmul = dyn_cast<MatmulOp>(op))
    return typeOf(matmul.getLhs()).getShape().back() == 1;
  return isa<InputOp, LossScaleOp>(op) ||
         (isPure(op) && !op->hasTrait<trait::Moves>() &&
          !isa<WeightOp, PinOp, AttentionOp, AttentionGradOp, RouteOp,
               GroupedMatmulOp, GroupedMatmulGradOp, DispatchOp, CombineOp>(
              op));
}

Propagation::Propagation(FuncOp function, bool splitsWeights)
    : splitsWeights(splitsWeights) {
  if (auto start = findBackward(function); start != function.getBody()->end())
    backward = &*start;
  for (Operation &op : *function.getBody())
    if (isCheap(&op) && llvm::all_of(op.getOperands(), [&](Value operand) {
          return floats(operand.getDefiningOp());
        }))
      floating.insert(&op);
  for (GradientOp gradient : function.getOps<GradientOp>())
    gradients[gradient.getTargetAttr()] = gradient;
  for (Operation &op : llvm::reverse(*function.getBody())) {
    if (auto decode = dyn_cast<DequantizeOp>(op))
      ofScales.insert(decode.getScales().getDefiningOp());
    if (ofScales.contains(&op))
      for (Value operand : op.getOperands())
        ofScales.insert(operand.getDefiningOp());
  }
}

void Propagation::seed(Value value, SplitAttr split) {
  // Splitting is for long sequences.
  constexpr int64_t longSize = 1024;
  if (floats(value.getDefiningOp()) || !seen.insert({value, split}).second)
    return;
  int64_t elements =
      typeOf(value).getNumElements().evaluate([](int64_t) { return longSize; });
  arrivals.push({{elements, -++seeds}, value, split});
}

void Propagation::assign(Operation *op, const OpSharding &sharding) {
  shardings[op] = sharding;
  assigned.push_back(op);
  for (auto [port, placement] : llvm::enumerate(sharding.ports))
    if (placement.split)
      seed(getPort(op, port), placement.split);
  if (auto weight = dyn_cast<WeightOp>(op))
    if (GradientOp gradient = gradients.lookup(weight.getTargetAttr());
        gradient && !shardings.contains(gradient))
      assign(gradient, sharding);
}

/// Once the splits of slices that make up a tensor are known, so is its own.
void Propagation::joinSlices(SliceOp slice) {
  std::map<int64_t, SliceOp> parts;
  for (Operation *user : slice.getInput().getUsers())
    if (auto part = dyn_cast<SliceOp>(user);
        part && part.getDim() == slice.getDim() && open.contains(part))
      parts[part.getStart().getValue().getConstant().value_or(-1)] = part;
  SmallVector<Segment> segments;
  Size end = 0;
  for (auto [start, part] : parts) {
    SmallVector<Segment> own = unrollSegments(open[part]);
    if (end != start || own.empty())
      return;
    segments.append(own);
    end = end + shapeOf(part)[part.getDim()];
  }
  SplitAttr split = open[slice];
  if (end == shapeOf(slice.getInput())[slice.getDim()])
    seed(slice.getInput(),
         SplitAttr::make(split.getMeshAxis(), split.getDim(), segments));
}

bool Propagation::visit(Operation *op, size_t port, SplitAttr split) {
  if (barriers.contains(op) || isa<OutputOp>(op))
    return true;
  if (auto known = shardings.find(op); known != shardings.end())
    return known->second.ports[port].split == split;
  std::optional<OpSharding> sharding = findOpSharding(op, port, split);
  if (isa<WeightOp>(op) && splitsWeights)
    sharding = OpSharding{{{split}}};
  if (sharding) {
    assign(op, *sharding);
    return allowsSums || !isa<ReduceOp>(op) || !sharding->ports.back().partial;
  }
  auto slice = dyn_cast<SliceOp>(op);
  if (ofScales.contains(op))
    return true;
  if (slice ? port == 0 : !isa<ConcatOp>(op))
    return false;
  open[op] = split;
  if (slice)
    joinSlices(slice);
  return true;
}

bool Propagation::advance() {
  auto [urgency, value, split] = arrivals.top();
  arrivals.pop();
  auto result = cast<OpResult>(value);
  Operation *producer = result.getOwner();
  bool smooth =
      visit(producer, producer->getNumOperands() + result.getResultNumber(),
            split) ||
      !isInForward(producer);
  // In the function's order, which unlike that of the uses survives printing.
  auto uses = llvm::to_vector(llvm::make_pointer_range(value.getUses()));
  llvm::sort(uses, [](OpOperand *lhs, OpOperand *rhs) {
    if (lhs->getOwner() == rhs->getOwner())
      return lhs->getOperandNumber() < rhs->getOperandNumber();
    return lhs->getOwner()->isBeforeInBlock(rhs->getOwner());
  });
  for (OpOperand *use : uses)
    smooth &= visit(use->getOwner(), use->getOperandNumber(), split) ||
              !isInForward(use->getOwner());
  return smooth;
}

void Propagation::run() {
  while (!arrivals.empty())
    advance();
  seen.clear();
  assigned.clear();
  open.clear();
}

bool Propagation::attempt(
    Operation *op, size_t port, SplitAttr split,
    function_ref<bool(Operation *, const OpSharding &)> accepts) {
  bool good = !shardings.contains(op) && visit(op, port, split);
  while (good && !arrivals.empty())
    good = advance();
  for (auto [unfinished, part] : open)
    good &= shardings.contains(unfinished) || !isInForward(unfinished);
  good = good && llvm::any_of(assigned, [&](Operation *each) {
           return isInForward(each) &&
                  (!accepts || accepts(each, shardings[each]));
         });
  if (!good)
    for (Operation *each : assigned)
      shardings.erase(each);
  arrivals = {};
  run();
  return good;
}

} // namespace dsx
