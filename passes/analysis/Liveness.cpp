// Liveness in a straight list of ops: one walk from the end finds it.

#include "passes/analysis/Liveness.h"

using namespace mlir;

namespace dsx {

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

void eraseWithUsers(Operation *op) {
  while (!op->use_empty())
    eraseWithUsers(*op->user_begin());
  op->erase();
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

} // namespace dsx
