// A concatenation among elementwise ops makes them store what it joins and read
// it again. Here they work piece by piece instead, and it comes last, where it
// costs nothing: each piece is written straight to its place.

#include "dialect/Builder.h"
#include "passes/Passes.h"

#include "llvm/ADT/SetVector.h"

#include <map>

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_DISTRIBUTECONCATS
#include "passes/Passes.h.inc"

namespace {

/// Each piece has a copy of the ops.
constexpr size_t mostPieces = 4, mostOps = 32;

bool isElementwise(Operation *op) { return op->hasTrait<trait::Elementwise>(); }

/// The ops that serve only to compute one value, which is cut along its last
/// dimension.
class Expression {
public:
  explicit Expression(Operation *root) : root(root), builder(root) {
    ops.insert(root);
    // An op is looked at again with each of its users, so also after the last.
    for (size_t next = 0; next < ops.size() && ops.size() <= mostOps; ++next)
      for (Value operand : ops[next]->getOperands())
        if (Operation *op = operand.getDefiningOp();
            canCut(op) && llvm::all_of(op->getUsers(), [&](Operation *user) {
              return ops.contains(user);
            }))
          ops.insert(op);
  }

  ArrayRef<Operation *> getOps() const { return ops.getArrayRef(); }
  bool contains(Operation *op) const { return ops.contains(op); }

  /// Whether all that it reads can be read in pieces.
  bool isPlain() const {
    return ops.size() <= mostOps && llvm::all_of(ops, [](Operation *op) {
             return llvm::none_of(op->getOperands(), [](Value operand) {
               return isa<IotaOp, RandomOp>(operand.getDefiningOp()) ||
                      llvm::any_of(typeOf(operand).getLayout(),
                                   [](AxisLayout layout) {
                                     return layout.kind == LayoutKind::Split;
                                   });
             });
           });
  }

  /// Whether some concatenation or slice stands after other work.
  bool isInterrupted() const {
    return !isa<ConcatOp>(root) || llvm::any_of(ops, [&](Operation *op) {
      return isa<SliceOp>(op) && contains(op->getOperand(0).getDefiningOp());
    });
  }

  void cutAs(ConcatOp concat) {
    SmallVector<Value> pieces;
    int64_t start = 0;
    for (Value input : concat.getInputs()) {
      pieces.push_back(getPiece(root->getResult(0), start, lengthOf(input)));
      start += lengthOf(input);
    }
    TensorType type = typeOf(root->getResult(0));
    root->replaceAllUsesWith(
        ConcatOp::create(builder, type, pieces, type.getRank() - 1));
    // Each stands after all its users.
    for (Operation *op : ops)
      if (op->use_empty())
        op->erase();
  }

  /// That of the last dimension, or 0 if it is not fixed.
  static int64_t lengthOf(Value value) {
    return shapeOf(value).empty()
               ? 1
               : shapeOf(value).back().getConstant().value_or(0);
  }

private:
  bool canCut(Operation *op) const {
    auto isLast = [&](uint64_t dim) {
      return dim + 1 == shapeOf(op->getResult(0)).size();
    };
    if (auto slice = dyn_cast<SliceOp>(op))
      return isLast(slice.getDim()) &&
             slice.getStart().getValue().getConstant() && lengthOf(slice) > 1;
    if (auto concat = dyn_cast<ConcatOp>(op))
      return isLast(concat.getDim()) &&
             llvm::all_of(concat.getInputs(), lengthOf);
    return isElementwise(op) && lengthOf(op->getResult(0)) > 1;
  }

  Value getPiece(Value value, int64_t start, int64_t length) {
    if (lengthOf(value) == 1)
      return value;
    Value &piece = made[{value.getAsOpaquePointer(), start, length}];
    if (!piece)
      piece = makePiece(value, start, length);
    return piece;
  }

  Value makePiece(Value value, int64_t start, int64_t length) {
    Operation *op = value.getDefiningOp();
    if (auto slice = dyn_cast<SliceOp>(op); slice && contains(op))
      return getPiece(slice.getInput(),
                      start +
                          slice.getStart().getValue().getConstant().value_or(0),
                      length);
    if (isa<ConcatOp>(op) && contains(op)) {
      int64_t offset = start;
      for (Value input : op->getOperands()) {
        if (offset >= 0 && offset + length <= lengthOf(input))
          return getPiece(input, offset, length);
        offset -= lengthOf(input);
      }
    }
    if (!isElementwise(op) || !contains(op))
      return builder.slice(value, typeOf(value).getRank() - 1, start, length);
    auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
      return getPiece(operand, start, length);
    });
    Shape shape(shapeOf(value));
    shape.back() = length;
    Operation *copy = builder.clone(*op);
    copy->setOperands(operands);
    copy->getResult(0).setType(typeOf(value).withShape(shape));
    return copy->getResult(0);
  }

  Operation *root;
  Builder builder;
  llvm::SetVector<Operation *> ops;
  std::map<std::tuple<void *, int64_t, int64_t>, Value> made;
};

/// The last of the elementwise ops that `concat` alone leads to, unless more
/// would join their kernel. That may be `concat` itself.
Operation *findRoot(ConcatOp concat) {
  Operation *root = concat;
  while (root->hasOneUse() && isElementwise(*root->user_begin()))
    root = *root->user_begin();
  return llvm::any_of(root->getUsers(), isFusible) ? nullptr : root;
}

/// A piece of one element would be taken to broadcast.
bool hasFewPieces(ConcatOp concat) {
  return concat.getDim() + 1 == shapeOf(concat).size() &&
         concat.getInputs().size() <= mostPieces &&
         llvm::all_of(concat.getInputs(), [](Value input) {
           return Expression::lengthOf(input) > 1;
         });
}

struct DistributeConcatsPass
    : impl::DistributeConcatsBase<DistributeConcatsPass> {
  void runOnOperation() override {
    for (FuncOp function : getOperation().getOps<FuncOp>()) {
      auto concats =
          llvm::filter_to_vector(function.getOps<ConcatOp>(), hasFewPieces);
      // From the end, so that an expression takes along the earlier ones in it.
      DenseSet<Operation *> taken;
      for (ConcatOp concat : llvm::reverse(concats)) {
        Operation *root = taken.contains(concat) ? nullptr : findRoot(concat);
        if (!root)
          continue;
        Expression expression(root);
        if (!expression.contains(concat) || !expression.isInterrupted() ||
            !expression.isPlain())
          continue;
        taken.insert_range(expression.getOps());
        expression.cutAs(concat);
      }
    }
  }
};

} // namespace
} // namespace dsx
