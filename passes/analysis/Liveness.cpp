// Liveness in a straight list of ops: one walk from the end finds it.

#include "passes/analysis/Liveness.h"

using namespace mlir;

namespace dsx {
namespace {

/// The value whose memory `value` lies in.
Value findStorage(Value value) {
  Operation *op = value.getDefiningOp();
  while (op->hasTrait<trait::View>() || isa<WaitOp, DeferOp>(op)) {
    value = op->getOperand(0);
    op = value.getDefiningOp();
  }
  return value;
}

int64_t ownBytes(Value storage, ArrayRef<int64_t> hints) {
  Operation *op = storage.getDefiningOp();
  if (isa<InputOp, ReadOp, RefreshOp, StaleOp, StoreOp, SavedOp, AccumulatedOp,
          DeferredOp>(op) ||
      op->hasTrait<trait::Generator>() ||
      llvm::any_of(storage.getUsers(),
                   llvm::IsaPred<SaveOp, AccumulateLocalOp>))
    return 0;
  if (auto token = dyn_cast<TokenType>(storage.getType()))
    return estimateBytes(token.getPayload(), hints);
  return estimateBytes(typeOf(storage), hints);
}

} // namespace

void eraseDeadOps(FuncOp function) {
  for (Operation &op :
       llvm::make_early_inc_range(llvm::reverse(*function.getBody()))) {
    Operation *started = &op;
    if (auto wait = dyn_cast<WaitOp>(op))
      started = wait.getToken().getDefiningOp();
    if (op.use_empty() &&
        (isOpTriviallyDead(&op) || isa<AllGatherOp, RefreshOp>(started)))
      op.erase();
  }
}

int64_t estimate(Size size, ArrayRef<int64_t> hints) {
  return size.evaluate([&](int64_t symbol) {
    return symbol < std::ssize(hints) ? hints[symbol] : typicalSize;
  });
}

int64_t estimateBytes(TensorType type, ArrayRef<int64_t> hints) {
  constexpr int64_t mostBytes = int64_t{1} << 46;
  int64_t bytes = estimate(type.getBytes(), hints);
  // Bounded, so that sums of estimates do not overflow.
  return std::clamp<int64_t>(bytes, 0, mostBytes);
}

int64_t estimatePeakBytes(FuncOp function, ArrayRef<int64_t> hints) {
  DenseSet<Value> live;
  int64_t bytes = 0, peak = 0;
  for (Operation &op : llvm::reverse(*function.getBody())) {
    for (Value operand : op.getOperands())
      if (Value storage = findStorage(operand); live.insert(storage).second)
        bytes += ownBytes(storage, hints);
    peak = std::max(peak, bytes);
    for (Value result : op.getResults())
      if (live.erase(result))
        bytes -= ownBytes(result, hints);
  }
  return peak;
}

} // namespace dsx
