// Matches the forward from its last matmul up, and then the backward, which
// must be that forward's derivative op for op: a hook or a `detach` may have
// changed it.

#include "passes/simplify/WrittenAttention.h"

#include "passes/analysis/Order.h"
#include "passes/simplify/MaskStructure.h"

#include "llvm/ADT/SetVector.h"

#include <cmath>

using namespace mlir;

namespace dsx {
namespace {

/// Whether it only changes the type of floats, or the dimensions before the
/// last two.
bool keepsMatrices(Operation *op) {
  if (isa<CastOp>(op))
    return isa<FloatType>(elementOf(op->getOperand(0))) &&
           isa<FloatType>(elementOf(op->getResult(0)));
  return isa<ReshapeOp>(op) && shapeOf(op->getOperand(0)).take_back(2) ==
                                   shapeOf(op->getResult(0)).take_back(2);
}

bool turnsMatrices(Operation *op) {
  auto transpose = dyn_cast<TransposeOp>(op);
  if (!transpose)
    return false;
  auto order = llvm::to_vector(transpose.getPermutation());
  std::reverse(order.end() - std::min<size_t>(order.size(), 2), order.end());
  return llvm::is_sorted(order);
}

/// What a batch of matrices is a view or a cast of, and whether it is turned.
std::pair<Value, bool> findMatrices(Value value, bool turned = false) {
  Operation *op = value.getDefiningOp();
  if (!keepsMatrices(op) && !turnsMatrices(op))
    return {value, turned};
  return findMatrices(op->getOperand(0), turned != turnsMatrices(op));
}

bool isTurned(Value value, Value other) {
  return findMatrices(value) == findMatrices(other, /*turned=*/true);
}

bool isSame(Value value, Value other) {
  return findMatrices(value) == findMatrices(other);
}

bool reducesKeys(ReduceOp op, StringRef kind) {
  return op && op.getKind() == kind && op.getDims().equals({3});
}

class WrittenAttention {
public:
  explicit WrittenAttention(MatmulOp last) : last(last) {}

  bool match() {
    if (!matchForward() || !matchBackward())
      return false;
    // Nothing else may use what will be gone.
    for (Operation *op : inside)
      for (Operation *user : op->getUsers())
        if (!inside.contains(user) &&
            !llvm::is_contained<std::array<Operation *, 5>>(
                {last, queryGrad, keyGrad, valueGrad, sinkGrad}, user))
          return false;
    return true;
  }

  void rewrite();

private:
  /// The `Op` that `value` comes from, past what keeps its matrices.
  template <typename Op>
  Op take(Value value) {
    SmallVector<Operation *> path{value.getDefiningOp()};
    while (keepsMatrices(path.back()))
      path.push_back(path.back()->getOperand(0).getDefiningOp());
    auto op = dyn_cast<Op>(path.back());
    if (op)
      inside.insert_range(path);
    return op;
  }

  /// Steps up past constant factors, and returns their product.
  double takeFactors(Value &value) {
    double product = 1;
    for (;;) {
      Operation *op = findMatrices(value).first.getDefiningOp();
      if (!isa<MulOp, DivOp>(op) || findMatrices(value).second)
        return product;
      bool isFirst = isa<MulOp>(op) && matchConstant(op->getOperand(0));
      std::optional<double> factor = matchConstant(op->getOperand(!isFirst));
      if (!factor)
        return product;
      product *= isa<MulOp>(op) ? *factor : 1 / *factor;
      takeOperand(value);
      inside.insert(op);
      value = op->getOperand(isFirst);
    }
  }

  /// Steps up past `x - max(x)`.
  bool takeShift(Value &value) {
    auto shift = findMatrices(value).first.getDefiningOp<SubOp>();
    if (!shift || !take<SubOp>(value))
      return false;
    Operation *top = take<ReduceOp>(shift.getRhs());
    if (!reducesKeys(dyn_cast_if_present<ReduceOp>(top), "max")) {
      auto aten = take<AtenOp>(shift.getRhs());
      auto dim = aten && aten.getOp() == "aten::max.dim"
                     ? dyn_cast<IntegerAttr>(aten.getArgs()[1])
                     : nullptr;
      if (!dim || (dim.getInt() != -1 && dim.getInt() != 3) ||
          aten.getNumResults() != 2 || shapeOf(aten.getResult(0)).size() != 4)
        return false;
      top = argmax = aten;
    }
    value = shift.getLhs();
    return isSame(top->getOperand(0), value);
  }

  bool matchSoftmax(Value &value) {
    auto slice = take<SliceOp>(value);
    auto quotient = take<DivOp>(slice ? slice.getInput() : value);
    // Heads whose number changes are tokens, each of which weighs a few things
    // of its own. The kernels and the sharding rules are not made for that.
    if (!quotient || shapeOf(quotient).size() != 4 ||
        !shapeOf(quotient)[1].getConstant())
      return false;
    weights = quotient;
    auto exp = take<ExpOp>(quotient.getLhs());
    auto sum = take<ReduceOp>(quotient.getRhs());
    if (!exp || !reducesKeys(sum, "sum") || sum.getInput() != exp)
      return false;
    value = exp.getInput();
    if (!takeShift(value) ||
        (findMatrices(value).first.getDefiningOp<SubOp>() && !takeShift(value)))
      return false;
    scores = Shape(shapeOf(slice ? Value(slice) : weights));
    if (!slice)
      return true;
    auto concat = take<ConcatOp>(value);
    if (!concat || concat.getDim() != 3 || concat.getInputs().size() != 2 ||
        slice.getDim() != 3 || slice.getStart().getValue() != 0 ||
        shapeOf(concat.getInputs()[0]) != ArrayRef(scores))
      return false;
    value = concat.getInputs()[0];
    sink = concat.getInputs()[1];
    return shapeOf(sink)[3] == 1;
  }

  bool matchMasks(Value &value) {
    MaskStructure &structure = mask.emplace(scores, /*causal=*/false);
    // One that replaces a score also keeps the gradient from it.
    bool replacesByFinite = false;
    for (;;) {
      if (auto sum = take<AddOp>(value)) {
        bool isFirst = structure.add(sum.getLhs());
        if (shapeOf(sum) != ArrayRef(scores) ||
            (!isFirst && !structure.add(sum.getRhs())))
          return false;
        value = sum->getOperand(isFirst);
      } else if (auto select = take<SelectOp>(value)) {
        bool negated = hidesKey(matchConstant(select.getOnTrue()));
        std::optional<double> hidden =
            matchConstant(select->getOperand(negated ? 1 : 2));
        if (shapeOf(select) != ArrayRef(scores) || !hidesKey(hidden))
          return false;
        structure.require(select.getCondition(), negated);
        replacesByFinite |= hidden != -HUGE_VAL;
        selects.push_back(select);
        value = select->getOperand(negated ? 2 : 1);
      } else {
        break;
      }
      ++masks;
    }
    // A sink takes all the weight of a blind query.
    bool showsBlind = structure.mayBlind() && !sink;
    averages = showsBlind && structure.countFinite() > 0;
    return structure.isStructured() && !(showsBlind && replacesByFinite) &&
           !(averages && masks > 1);
  }

  bool matchForward() {
    Value value = last.getLhs();
    if (!matchSoftmax(value) || !matchMasks(value))
      return false;
    outer = takeFactors(value);
    tanh = take<TanhOp>(value);
    if (tanh) {
      value = tanh.getInput();
      inner = takeFactors(value);
    }
    first = take<MatmulOp>(value);
    return first && !first.getAddend() && first.getType().getRank() == 3 &&
           shapeOf(first) == shapeOf(last.getLhs()) &&
           shapeOf(first).take_back(2) == ArrayRef(scores).take_back(2) &&
           elementOf(first) == elementOf(last) && outer > 0 && inner > 0 &&
           std::isfinite(outer * inner);
  }

  /// The matmuls that the scores lead to next.
  SmallVector<MatmulOp> listReached() {
    llvm::SetVector<Operation *> reached(llvm::from_range, first->getUsers());
    SmallVector<MatmulOp> matmuls;
    for (size_t next = 0; next < reached.size(); ++next) {
      if (auto matmul = dyn_cast<MatmulOp>(reached[next]))
        matmuls.push_back(matmul);
      else
        reached.insert_range(reached[next]->getUsers());
    }
    return matmuls;
  }

  /// Notes the views and casts between an operand and the scores.
  Value takeOperand(Value value) {
    for (Operation *op = value.getDefiningOp();
         keepsMatrices(op) || turnsMatrices(op); op = value.getDefiningOp()) {
      inside.insert(op);
      value = op->getOperand(0);
    }
    return value;
  }

  bool matchBackward() {
    Value ofScores;
    for (MatmulOp matmul : listReached()) {
      if (matmul == last)
        continue;
      MatmulOp *role = &keyGrad;
      if (isTurned(matmul.getLhs(), last.getLhs()))
        role = &valueGrad;
      else if (isTurned(matmul.getRhs(), first.getRhs()))
        role = &queryGrad;
      else if (!isTurned(matmul.getLhs(), first.getLhs()))
        return false;
      if (std::exchange(*role, matmul) || matmul.getAddend() ||
          elementOf(matmul) != elementOf(last))
        return false;
      Value operand = matmul->getOperand(role == &keyGrad);
      Value source = takeOperand(operand);
      if (role == &valueGrad)
        outputGrad = matmul.getRhs();
      else if (isSame(operand, source) && (!ofScores || ofScores == source))
        ofScores = source;
      else
        return false;
    }
    return !ofScores || matchScoreGrad(ofScores);
  }

  static bool isClose(double value, double other) {
    return std::abs(value - other) <= 1e-12 * std::abs(other);
  }

  /// Steps up past `g * (1 - t * t)`.
  bool takeTanhGrad(Value &value) {
    auto product = take<MulOp>(value);
    auto slope = product ? take<SubOp>(product.getRhs()) : nullptr;
    auto square = slope ? take<MulOp>(slope.getRhs()) : nullptr;
    if (!square || matchConstant(slope.getLhs()) != 1.0 ||
        takeOperand(square.getLhs()) != tanh ||
        square.getRhs() != square.getLhs())
      return false;
    value = product.getLhs();
    return true;
  }

  /// Steps up past the gradient of a maximum that was subtracted, which is 0.
  bool takeShiftGrad(Value &value) {
    auto sum = take<AddOp>(value);
    auto scatter = sum ? take<AtenOp>(sum.getRhs()) : nullptr;
    if (!scatter || scatter.getOp() != "aten::scatter.src" ||
        matchConstant(scatter.getOperand(0)) != 0.0 ||
        scatter.getOperand(1) != argmax.getResult(1))
      return false;
    auto total = take<ReduceOp>(scatter.getOperand(2));
    auto negated = total ? take<NegOp>(total.getInput()) : nullptr;
    value = sum.getLhs();
    return reducesKeys(total, "sum") && negated &&
           takeOperand(negated.getInput()) == findMatrices(value).first;
  }

  bool takeSinkGrad(Value &value) {
    auto slice = take<SliceOp>(value);
    if (!slice || slice.getDim() != 3 || slice.getStart().getValue() != 0)
      return false;
    value = slice.getInput();
    for (Operation *user : value.getUsers())
      if (auto other = dyn_cast<SliceOp>(user);
          other && other.getDim() == 3 &&
          other.getStart().getValue() == scores[3])
        sinkGrad = other;
    return true;
  }

  /// Steps up past `p * (g - sum(g * p))`.
  bool takeSoftmaxGrad(Value &value) {
    auto product = take<MulOp>(value);
    auto centred = product ? take<SubOp>(product.getRhs()) : nullptr;
    auto sum = centred ? take<ReduceOp>(centred.getRhs()) : nullptr;
    auto term = reducesKeys(sum, "sum") ? take<MulOp>(sum.getInput()) : nullptr;
    if (!term || !isSame(product.getLhs(), weights) ||
        takeOperand(product.getLhs()) != weights ||
        term.getRhs() != product.getLhs() || term.getLhs() != centred.getLhs())
      return false;
    value = centred.getLhs();
    return true;
  }

  bool matchScoreGrad(Value value) {
    if (tanh && !(isClose(takeFactors(value), inner) && takeTanhGrad(value)))
      return false;
    if (!isClose(takeFactors(value), outer))
      return false;
    for (SelectOp forward : llvm::reverse(selects)) {
      auto select = take<SelectOp>(value);
      bool negated = hidesKey(matchConstant(forward.getOnTrue()));
      if (!select || select.getCondition() != forward.getCondition() ||
          matchConstant(select->getOperand(negated ? 1 : 2)) != 0.0)
        return false;
      value = select->getOperand(negated ? 2 : 1);
    }
    if ((sink && !takeSinkGrad(value)) ||
        (argmax && !argmax.getResult(1).use_empty() && !takeShiftGrad(value)) ||
        !takeSoftmaxGrad(value))
      return false;
    if (sink) {
      auto concat = take<ConcatOp>(value);
      if (!concat || concat.getInputs().size() != 2 ||
          shapeOf(concat.getInputs()[0]) != ArrayRef(scores) ||
          matchConstant(concat.getInputs()[1]) != 0.0)
        return false;
      value = concat.getInputs()[0];
    }
    auto matmul = take<MatmulOp>(value);
    if (!matmul || matmul.getAddend() ||
        !isTurned(matmul.getRhs(), last.getRhs()) ||
        (outputGrad && !isSame(outputGrad, matmul.getLhs())))
      return false;
    outputGrad = matmul.getLhs();
    return elementOf(outputGrad) == elementOf(last);
  }

  /// From `[b*h, m, n]` to `[b, h, m, n]`.
  Value byHeads(Builder &builder, Value matrices) const {
    ArrayRef<Size> shape = shapeOf(matrices);
    return builder.reshape(matrices,
                           {scores[0], scores[1], shape[1], shape[2]});
  }

  void rewriteBackward(AttentionOp forward, Value output, Value lse);

  MatmulOp first, last, queryGrad, keyGrad, valueGrad;
  /// The ops on the scores, of the forward and the backward.
  DenseSet<Operation *> inside;
  Shape scores;
  Value weights, sink, outputGrad;
  SliceOp sinkGrad;
  AtenOp argmax;
  TanhOp tanh;
  /// The factors before and after the tanh, if there is one.
  double inner = 1, outer = 1;
  std::optional<MaskStructure> mask;
  SmallVector<SelectOp> selects;
  int masks = 0;
  bool averages = false;
};

/// A sink is one more key, without a value. It fades the output, and the
/// backward of that is attention's own, given the log-sum-exp with the sink.
void WrittenAttention::rewrite() {
  Builder builder(last);
  Value query = byHeads(builder, first.getLhs());
  Value key = builder.transpose(byHeads(builder, first.getRhs()), {0, 1, 3, 2});
  Value value = byHeads(builder, last.getRhs());
  Shape shape(scores);
  shape.back() = shapeOf(value).back();
  Type wide = elementOf(last).isF64() ? elementOf(last) : builder.getF32Type();
  TensorType type = last.getType().withShape(shape);
  NamedAttrList attributes;
  attributes.set("scale", builder.getF64FloatAttr(inner * outer));
  if (tanh)
    attributes.set("softcap", builder.getF64FloatAttr(outer));
  if (averages)
    attributes.set("blind_averages", builder.getUnitAttr());
  auto forward = AttentionOp::create(
      builder,
      TypeRange{
          type,
          type.withShape(ArrayRef(shape).drop_back()).withElementType(wide)},
      ValueRange{query, key, value}, attributes.getAttrs());
  if (mask)
    mask->applyTo(forward);
  shape.back() = 1;
  Value output = forward.getOutput();
  Value lse = builder.reshape(forward.getLse(), shape);
  if (sink) {
    sink = builder.cast(sink, wide);
    Value top = builder.map<MaxOp>(lse, sink);
    Value own = builder.map<ExpOp>(builder.map<SubOp>(lse, top));
    Value total = builder.map<AddOp>(
        own, builder.map<ExpOp>(builder.map<SubOp>(sink, top)));
    lse = builder.map<AddOp>(top, builder.map<LogOp>(total));
    output = builder.cast(builder.map<MulOp>(builder.cast(output, wide),
                                             builder.map<DivOp>(own, total)),
                          elementOf(last));
  }
  last.replaceAllUsesWith(builder.reshape(output, shapeOf(last)));
  if (outputGrad)
    rewriteBackward(forward, output, lse);
}

void WrittenAttention::rewriteBackward(AttentionOp forward, Value output,
                                       Value lse) {
  auto replaced = llvm::filter_to_vector(
      std::array<Operation *, 4>{queryGrad, keyGrad, valueGrad, sinkGrad},
      [](Operation *op) { return op != nullptr; });
  Builder builder(*llvm::min_element(replaced, comesBefore));
  hoistWithOperands(outputGrad.getDefiningOp(), &*builder.getInsertionPoint());
  Value grad = byHeads(builder, outputGrad);
  SmallVector<Value> operands{grad, output,
                              builder.reshape(lse, shapeOf(forward.getLse()))};
  llvm::append_range(operands, forward.getOperands());
  auto backward = AttentionGradOp::create(
      builder, forward.getOperands().take_front(3).getTypes(), operands,
      forward->getAttrDictionary().getValue());
  auto replace = [&](MatmulOp matmul, Value with) {
    if (matmul)
      matmul.replaceAllUsesWith(builder.reshape(with, shapeOf(matmul)));
  };
  replace(queryGrad, backward.getQueryGrad());
  replace(keyGrad, builder.transpose(backward.getKeyGrad(), {0, 1, 3, 2}));
  replace(valueGrad, backward.getValueGrad());
  if (!sinkGrad)
    return;
  Type wide = elementOf(lse);
  Value mean = builder.reduce(
      "sum",
      builder.map<MulOp>(builder.cast(grad, wide), builder.cast(output, wide)),
      {3});
  Value weight = builder.map<ExpOp>(builder.map<SubOp>(sink, lse));
  sinkGrad.replaceAllUsesWith(
      builder.cast(builder.map<NegOp>(builder.map<MulOp>(weight, mean)),
                   elementOf(sinkGrad)));
}

} // namespace

bool foldWrittenAttention(FuncOp function) {
  bool folded = false;
  for (MatmulOp matmul : llvm::to_vector(function.getOps<MatmulOp>())) {
    if (matmul.getType().getRank() != 3 || matmul.getAddend())
      continue;
    if (WrittenAttention written(matmul); written.match()) {
      written.rewrite();
      folded = true;
    }
  }
  return folded;
}

} // namespace dsx
