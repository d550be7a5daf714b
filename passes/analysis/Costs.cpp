// Times ops that are not yet fused, at a cluster's rates.

#include "passes/analysis/Costs.h"

#include "passes/analysis/Liveness.h"
#include "runtime/program/Options.pb.h"

#include <google/protobuf/text_format.h>

using namespace mlir;

namespace dsx {

/// Bounded, so that sums of times do not overflow.
static int64_t roundTime(double seconds) {
  constexpr double longest = 1e11;
  return std::llround(std::fmin(std::fmax(seconds * 1e9, 0), longest));
}

bool isHeavy(Operation *op) {
  return isa<MatmulOp, AttentionOp, AttentionGradOp, EmbeddingOp,
             EmbeddingGradOp, GroupedMatmulOp, GroupedMatmulGradOp, AtenOp,
             EagerOp, EagerGradOp, ScanOp, ScanGradOp>(op);
}

CostModel::CostModel(const std::string &text, ArrayRef<int64_t> hints)
    : rates(std::make_shared<proto::Rates>()), hints(hints) {
  google::protobuf::TextFormat::ParseFromString(text, rates.get());
}

double CostModel::countFlops(Operation *op) const {
  auto count = [&](Size size) {
    return static_cast<double>(estimate(size, hints));
  };
  if (auto counted = dyn_cast<HasArithmetic>(op)) {
    Arithmetic arithmetic = counted.getArithmetic();
    double flops = arithmetic.scale;
    for (Size factor : arithmetic.factors)
      flops *= count(factor);
    return flops;
  }
  // As if each row of the largest operand met each weight once.
  auto guess = [&](auto eager, double matmuls) {
    double weights = 0, rows = 1;
    for (Value weight : eager.getInputs().take_front(eager.getWeights()))
      weights += count(typeOf(weight).getNumElements());
    for (Value input : eager.getInputs().drop_front(eager.getWeights()))
      if (!shapeOf(input).empty())
        rows = std::max(rows, count(product(shapeOf(input).drop_back())));
    return 2 * matmuls * rows * weights;
  };
  if (auto eager = dyn_cast<EagerOp>(op))
    return guess(eager, 1);
  auto eager = dyn_cast<EagerGradOp>(op);
  return eager ? guess(eager, 2) : 0;
}

int64_t CostModel::getTime(Operation *op) const {
  bool fuses = op->hasTrait<trait::Elementwise>();
  if (!fuses && !isHeavy(op) &&
      !isa<ReduceOp, ConcatOp, DispatchOp, CombineOp, CrossEntropyOp,
           CrossEntropyGradOp, CausalConvOp, CausalConvGradOp, DequantizeOp>(
          op))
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
  bool isHalf = llvm::any_of(touched, [](Value tensor) {
    return typeOf(tensor).getElementBytes() == 2;
  });
  double rate =
      (isHalf ? rates->half() : rates->fp32()) *
      (isa<AttentionOp, AttentionGradOp>(op) ? rates->attention() : 1);
  return roundTime(rates->op_overhead() +
                   std::max(countFlops(op) / rate, bytes / rates->memory()));
}

int64_t CostModel::getSendTime(Value tensor) const {
  auto bytes = static_cast<double>(estimateBytes(typeOf(tensor), hints));
  return getSendOverhead() + roundTime(bytes / rates->link().bandwidth());
}

int64_t CostModel::getSendOverhead() const {
  return roundTime(rates->link().latency());
}

} // namespace dsx
