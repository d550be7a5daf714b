// A kernel reduces along one set of dimensions. So a norm's backward would read
// its operands twice: once by rows, and once by columns for the weight.

#include "dialect/Builder.h"
#include "passes/Passes.h"
#include "passes/analysis/Order.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_SUMCOLUMNSBYROWS
#include "passes/Passes.h.inc"

namespace {

constexpr int64_t fewestColumns = 32;
/// So the partial sums are at most an eighth of what they add up.
constexpr int64_t fewestRowsInPart = 8;
/// Enough parts to fill a GPU, where a warp takes a row up to this long and a
/// block any other.
constexpr int64_t longestShortRow = 1024, shortParts = 4096, longParts = 512;

bool staysInKernel(Operation *op) {
  return isFusible(op) || op->hasTrait<trait::View>() || isa<SavedOp>(op);
}

/// Whether a sum or maximum of rows that stands near `sum` needs a value that
/// is computed for both.
bool adjoinsRows(ReduceOp sum) {
  DenseSet<Operation *> near;
  for (auto step : {+[](Operation *op) { return op->getNextNode(); },
                    +[](Operation *op) { return op->getPrevNode(); }})
    for (Operation *op = sum; op && staysInKernel(op); op = step(op))
      near.insert(op);
  ArrayRef<Size> shape = shapeOf(sum.getInput());
  llvm::SetVector<Operation *> linked;
  linked.insert(sum);
  auto link = [&](Operation *op) {
    if (near.contains(op) && isFusible(op) &&
        ArrayRef(Domain::of(op).shape) == shape)
      linked.insert(op);
  };
  for (size_t next = 0; next < linked.size(); ++next) {
    Operation *op = linked[next];
    if (isa<ReduceOp>(op) &&
        llvm::equal(Domain::of(op).reduced, std::array{std::ssize(shape) - 1}))
      return true;
    for (Value operand : op->getOperands())
      link(operand.getDefiningOp());
    llvm::for_each(op->getUsers(), link);
  }
  return false;
}

void splitSum(ReduceOp sum) {
  TensorType type = sum.getInput().getType();
  int64_t columns =
      type.getRank() > 1 ? type.getShape().back().getConstant().value_or(0) : 0;
  if (sum.getKind() != "sum" || !type.getElementType().isF32() ||
      columns < fewestColumns || columns > PartialSumsOp::mostColumns ||
      shapeOf(sum).back() != columns ||
      product(shapeOf(sum).drop_back()) != 1 ||
      Domain::of(sum).reduced.empty() || !adjoinsRows(sum))
    return;
  Size parts = Size::apply(
      Size::Kind::Min,
      ceilDiv(product(type.getShape().drop_back()), fewestRowsInPart),
      columns <= longestShortRow ? shortParts : longParts);
  Builder builder(sum);
  Value partial = PartialSumsOp::create(
      builder, type.withShape({parts, columns}), sum.getInput());
  auto rest = ReduceOp::create(builder, sum.getType().withShape({1, columns}),
                               partial, "sum", ArrayRef<int64_t>{0});
  sum.replaceAllUsesWith(builder.reshape(rest, shapeOf(sum)));
  sum.erase();
  // The kernel ends where the partial sums are first read.
  Operation *end = rest;
  while (end->getNextNode() && staysInKernel(end))
    end = end->getNextNode();
  if (end != rest && !staysInKernel(end))
    sinkWithUsers(rest, end);
}

struct SumColumnsByRowsPass : impl::SumColumnsByRowsBase<SumColumnsByRowsPass> {
  void runOnOperation() override {
    for (FuncOp function : getOperation().getOps<FuncOp>())
      if (function.getKind() != "update")
        llvm::for_each(llvm::to_vector(function.getOps<ReduceOp>()), splitSum);
  }
};

} // namespace
} // namespace dsx
