// Estimates the effort of ops that are not yet fused, and times it at fixed
// rates, so that a program does not depend on where it was compiled.

#include "passes/analysis/Costs.h"

#include "passes/analysis/Liveness.h"

using namespace mlir;

namespace dsx {

/// Bounded, so that sums of times do not overflow.
static int64_t roundTime(double nanoseconds) {
  constexpr double longest = 1e11;
  return std::llround(std::min(nanoseconds, longest));
}

bool isHeavy(Operation *op) {
  return isa<MatmulOp, AttentionOp, AttentionGradOp, EmbeddingOp,
             EmbeddingGradOp, GroupedMatmulOp, GroupedMatmulGradOp, AtenOp,
             EagerOp, EagerGradOp>(op);
}

// One core with its neighbours on the host, or a recent GPU with its own on
// another host.
CostModel::CostModel(bool onGpu, ArrayRef<int64_t> hints)
    : machine(onGpu ? Machine{{{5e5}, {}, 2500, 1000}, 25, 10000}
                    : Machine{{{70}, {}, 10, 200}, 2, 10000}),
      hints(hints) {}

double CostModel::countElements(Value tensor) const {
  TensorType type = typeOf(tensor);
  return static_cast<double>(estimateBytes(type, hints)) /
         static_cast<double>(type.getElementBytes());
}

double CostModel::countFlops(Operation *op) const {
  auto length = [&](Value tensor, size_t fromEnd) {
    Size size = shapeOf(tensor).take_back(fromEnd).front();
    TensorType line = typeOf(tensor).withShape({size});
    return static_cast<double>(estimateBytes(line, hints)) /
           static_cast<double>(line.getElementBytes());
  };
  // Attention's kernels reach about half of a matmul's rate.
  auto attend = [&](auto attention, double products) {
    return 4 * products * countElements(attention.getQuery()) *
           length(attention.getKey(), 2) / (attention.getCausal() ? 2 : 1);
  };
  if (auto matmul = dyn_cast<MatmulOp>(op))
    return 2 * countElements(matmul) * length(matmul.getLhs(), 1);
  if (auto grouped = dyn_cast<GroupedMatmulOp>(op))
    return 2 * countElements(grouped) * length(grouped.getRows(), 1);
  if (auto grouped = dyn_cast<GroupedMatmulGradOp>(op))
    return 2 * countElements(grouped.getGrad()) * length(grouped.getRows(), 1);
  if (auto attention = dyn_cast<AttentionOp>(op))
    return attend(attention, 2);
  if (auto attention = dyn_cast<AttentionGradOp>(op))
    return attend(attention, 5);
  // As if each row of the largest operand met each weight once.
  auto guess = [&](auto eager, double products) {
    double weights = 0, rows = 1;
    for (Value weight : eager.getInputs().take_front(eager.getWeights()))
      weights += countElements(weight);
    for (Value input : eager.getInputs().drop_front(eager.getWeights()))
      if (!shapeOf(input).empty())
        rows = std::max(rows,
                        countElements(input) / std::max(length(input, 1), 1.0));
    return 2 * products * rows * weights;
  };
  if (auto eager = dyn_cast<EagerOp>(op))
    return guess(eager, 1);
  if (auto eager = dyn_cast<EagerGradOp>(op))
    return guess(eager, 2);

  auto aten = dyn_cast<AtenOp>(op);
  bool backward = aten && aten.getOp() == "aten::convolution_backward";
  if (!aten || (!backward && aten.getOp() != "aten::convolution") ||
      op->getNumResults() == 0 || op->getNumOperands() < (backward ? 3 : 2))
    return 0;
  Value output = backward ? op->getOperand(0) : op->getResult(0);
  Value weight = op->getOperand(backward ? 2 : 1);
  if (shapeOf(weight).empty())
    return 0;
  double filters = std::max(length(weight, shapeOf(weight).size()), 1.0);
  return (backward ? 4 : 2) * countElements(output) * countElements(weight) /
         filters;
}

int64_t CostModel::getTime(Operation *op) const {
  bool fuses = op->hasTrait<trait::Elementwise>();
  if (!fuses && !isHeavy(op) &&
      !isa<ReduceOp, ConcatOp, DispatchOp, CombineOp, CrossEntropyOp,
           CrossEntropyGradOp>(op))
    return 0;
  // A chain of elementwise ops reads little more than it writes, and a lookup
  // touches only the rows that it names.
  SmallVector<Value> touched;
  if (!isa<EmbeddingGradOp>(op))
    llvm::append_range(touched, op->getResults());
  if (isa<EmbeddingGradOp>(op))
    touched.push_back(op->getOperand(0));
  else if (!fuses && !isa<EmbeddingOp>(op))
    llvm::append_range(touched, op->getOperands());
  double bytes = 0;
  for (Value tensor : touched)
    bytes += static_cast<double>(estimateBytes(typeOf(tensor), hints));
  return roundTime(
      machine.rates.getTime({Effort::Kind::Product, countFlops(op), bytes}));
}

int64_t CostModel::getSendTime(Value tensor) const {
  auto bytes = static_cast<double>(estimateBytes(typeOf(tensor), hints));
  return roundTime(machine.sendOverhead + bytes / machine.linkBytes);
}

} // namespace dsx
