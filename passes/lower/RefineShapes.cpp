// Matmuls work on matrices and the rest of a model on batches of sequences, so
// reshapes stand between ops that could share a kernel. The ops on the coarser
// side take the finer shape: cutting a dimension in two is always a view.

#include "dialect/Builder.h"
#include "passes/Passes.h"
#include "passes/analysis/Order.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_REFINESHAPES
#include "passes/Passes.h.inc"

namespace {

bool computes(Operation *op) {
  return op->hasTrait<trait::Elementwise>() ||
         (isa<ReduceOp>(op) && !isPinnedSum(op));
}

/// A shape, and the same with some of its dimensions cut into several.
class Refinement {
public:
  static std::optional<Refinement> find(ArrayRef<Size> coarse,
                                        ArrayRef<Size> fine) {
    Refinement result{coarse, fine};
    size_t next = 0;
    for (Size size : coarse) {
      SmallVector<int64_t> &dims = result.parts.emplace_back();
      Size covered = 1;
      while (next < fine.size() && (dims.empty() || covered != size)) {
        covered = covered * fine[next];
        dims.push_back(static_cast<int64_t>(next++));
      }
      if (dims.empty() || covered != size)
        return std::nullopt;
    }
    if (next != fine.size() || fine.size() == coarse.size())
      return std::nullopt;
    return result;
  }

  /// Whether it has the coarse rank, and broadcasts to the coarse shape.
  bool covers(ArrayRef<Size> shape) const {
    return shape.size() == coarse.size() && broadcastsTo(shape, coarse);
  }

  /// For a shape that broadcasts to the coarse one.
  Shape refine(ArrayRef<Size> shape) const {
    Shape result;
    for (auto [size, dims] :
         llvm::zip(shape, ArrayRef(parts).take_back(shape.size())))
      for (int64_t dim : dims)
        result.push_back(size == 1 ? size : fine[dim]);
    return result;
  }

  /// Those of a dimension of a tensor of `rank` dimensions.
  SmallVector<int64_t> getParts(int64_t dim, size_t rank) const {
    auto own = ArrayRef(parts).take_back(rank);
    return llvm::map_to_vector(
        own[dim], [&](int64_t part) { return part - own.front().front(); });
  }

private:
  Refinement(ArrayRef<Size> coarse, ArrayRef<Size> fine)
      : coarse(coarse), fine(fine) {}

  Shape coarse, fine;
  SmallVector<SmallVector<int64_t>> parts;
};

/// Whether the op can be told in the finer shape.
bool allows(const Refinement &refinement, Operation *op) {
  return llvm::all_of(op->getOperands(), [&](Value operand) {
    auto iota = operand.getDefiningOp<IotaOp>();
    return llvm::none_of(typeOf(operand).getLayout(),
                         [](AxisLayout layout) {
                           return layout.kind == LayoutKind::Split;
                         }) &&
           (!iota ||
            refinement
                    .getParts(iota.getDimAttr().getInt(), shapeOf(iota).size())
                    .size() == 1);
  });
}

/// The ops that might share a kernel with `seed`, in order. They must change
/// together or not at all.
SmallVector<Operation *> findComponent(const Refinement &refinement,
                                       Operation *seed) {
  llvm::SetVector<Operation *> found;
  auto visit = [&](Operation *op) {
    if (computes(op) && refinement.covers(Domain::of(op).shape))
      found.insert(op);
  };
  visit(seed);
  for (size_t next = 0; next < found.size(); ++next) {
    Operation *op = found[next];
    if (!allows(refinement, op))
      return {};
    for (Value operand : op->getOperands())
      visit(operand.getDefiningOp());
    llvm::for_each(op->getUsers(), visit);
  }
  SmallVector<Operation *> ops = found.takeVector();
  sortByPlace(ops);
  return ops;
}

Value refineOperand(Builder &builder, const Refinement &refinement,
                    Value operand) {
  Shape shape = refinement.refine(shapeOf(operand));
  Operation *op = operand.getDefiningOp();
  if (isa<ReshapeOp>(op) &&
      typeOf(op->getOperand(0)) == typeOf(operand).withShape(shape))
    return op->getOperand(0);
  if (!op->hasTrait<trait::Generator>())
    return builder.reshape(operand, shape);
  Operation *copy = builder.clone(*op);
  copy->getResult(0).setType(typeOf(operand).withShape(shape));
  if (auto iota = dyn_cast<IotaOp>(copy))
    iota.setDim(
        refinement.getParts(iota.getDimAttr().getInt(), shapeOf(operand).size())
            .front());
  return copy->getResult(0);
}

/// Changes `op` in place, and reshapes its result back for its users.
void refine(const Refinement &refinement, Operation *op) {
  Builder builder(op);
  Value result = op->getResult(0);
  TensorType coarse = typeOf(result);
  for (OpOperand &operand : op->getOpOperands())
    operand.set(refineOperand(builder, refinement, operand.get()));
  if (auto reduce = dyn_cast<ReduceOp>(op)) {
    SmallVector<int64_t> dims;
    for (int64_t dim : reduce.getDims())
      llvm::append_range(dims, refinement.getParts(dim, coarse.getRank()));
    reduce.setDims(dims);
  }
  result.setType(coarse.withShape(refinement.refine(coarse.getShape())));
  builder.setInsertionPointAfter(op);
  auto back = ReshapeOp::create(builder, coarse, result);
  result.replaceAllUsesExcept(back, back);
}

void dissolve(ReshapeOp reshape) {
  Operation *producer = reshape.getInput().getDefiningOp();
  auto users = llvm::filter_to_vector(reshape->getUsers(), computes);
  if (!computes(producer) || users.empty())
    return;
  ArrayRef<Size> before = shapeOf(reshape.getInput()), after = shapeOf(reshape);
  bool cuts = before.size() < after.size();
  std::optional<Refinement> refinement =
      cuts ? Refinement::find(before, after) : Refinement::find(after, before);
  if (!refinement)
    return;
  for (Operation *seed : cuts ? SmallVector<Operation *>{producer} : users)
    for (Operation *op : findComponent(*refinement, seed))
      refine(*refinement, op);
}

struct RefineShapesPass : impl::RefineShapesBase<RefineShapesPass> {
  void runOnOperation() override {
    for (FuncOp function : getOperation().getOps<FuncOp>())
      for (ReshapeOp reshape : llvm::to_vector(function.getOps<ReshapeOp>()))
        dissolve(reshape);
  }
};

} // namespace
} // namespace dsx
