// A backward is linear in its gradient. So the logits' cotangent can go through
// the output layer by itself, in ops that vanish if it does not arrive.

#include "passes/tokens/DeferredLogits.h"

#include "dialect/Builder.h"

#include "mlir/IR/IRMapping.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace dsx {
namespace {

/// Whether `value` is best made again from its operands.
bool isRemade(Value value, IsWide isWide) {
  return isWide(value) || isa<ConstantOp, TransposeOp, ReshapeOp, BroadcastOp>(
                              value.getDefiningOp());
}

/// Adds `value` and all that it is made from to `sources`. Returns false if it
/// cannot be made again.
bool listSources(Value value, IsWide isWide, llvm::SetVector<Value> &sources) {
  Operation *op = value.getDefiningOp();
  if (!sources.insert(value))
    return true;
  if (!isRemade(value, isWide)) {
    return !typeOf(value).findMeasured() &&
           llvm::none_of(typeOf(value).getLayout(), [](AxisLayout layout) {
             return layout.kind == LayoutKind::Partial;
           });
  }
  bool isSimple = op->hasTrait<trait::View>() ||
                  isa<MatmulOp, ConstantOp>(op) ||
                  (op->hasTrait<trait::Elementwise>() && !isa<HashOp>(op));
  return isSimple && llvm::all_of(op->getOperands(), [&](Value operand) {
           return listSources(operand, isWide, sources);
         });
}

Value remake(Builder &builder, Value value, IsWide isWide, IRMapping &mapping) {
  if (mapping.contains(value) || !isRemade(value, isWide))
    return mapping.lookupOrDefault(value);
  for (Value operand : value.getDefiningOp()->getOperands())
    remake(builder, operand, isWide, mapping);
  return builder.clone(*value.getDefiningOp(), mapping)->getResult(0);
}

/// The ops that a cotangent passes while it is wide.
class CotangentPath {
public:
  CotangentPath(CotangentOp cotangent, IsWide isWide) : isWide(isWide) {
    if (cotangent)
      own[cotangent] = cotangent;
  }

  /// Returns false unless each is linear in the one operand that it comes by.
  bool find(FuncOp step) {
    DenseSet<Value> reached(llvm::from_range, own.keys());
    auto isReached = [&](Value value) { return reached.contains(value); };
    for (Operation &op : *step.getBody()) {
      auto found = llvm::find_if(op.getOperands(), isReached);
      if (found == op.operand_end())
        continue;
      size_t number = found - op.operand_begin();
      auto sum = dyn_cast<ReduceOp>(op);
      bool isLinear =
          op.hasTrait<trait::View>() || isa<AddOp, MulOp, NegOp, CastOp>(op) ||
          (isa<DivOp>(op) && number == 0) ||
          (isa<MatmulOp>(op) && number < 2) || (sum && sum.getKind() == "sum");
      if (!isLinear || llvm::count_if(op.getOperands(), isReached) > 1)
        return false;
      llvm::SetVector<Value> sources;
      for (Value operand : op.getOperands())
        if (!isa<AddOp>(op) && !isReached(operand) &&
            !listSources(operand, isWide, sources))
          return false;
      uses.push_back(&op.getOpOperand(number));
      if (staysWide(&op))
        reached.insert(op.getResult(0));
    }
    return true;
  }

  void separate() {
    IRMapping remade;
    for (OpOperand *use : uses) {
      Operation *op = use->getOwner();
      Value given = use->get(), result = op->getResult(0);
      Builder builder(op);
      if (isa<AddOp>(op) && own[given] == given) {
        // From here on the op's result is the rest of the gradient alone.
        own[result] = builder.broadcast(given, shapeOf(result));
        use->set(builder.scalar(0, given));
        bypassed.push_back(op);
        continue;
      }
      if (isa<AddOp>(op)) {
        own[result] = builder.broadcast(own[given], shapeOf(result));
        continue;
      }
      bool isAlone = own[given] == given;
      Operation *copy = isAlone ? op : builder.clone(*op);
      if (!isAlone && isa<MatmulOp>(op))
        cast<MatmulOp>(copy).getAddendMutable().clear();
      builder.setInsertionPoint(copy);
      for (OpOperand &operand : copy->getOpOperands()) {
        Value value = operand.get();
        if (value == given)
          operand.set(own[given]);
        else if (isWide(value))
          operand.set(remake(builder, value, isWide, remade));
      }
      own[result] = copy->getResult(0);
      if (isAlone || staysWide(op))
        continue;
      builder.setInsertionPointAfter(op);
      auto total =
          AddOp::create(builder, result.getType(), result, own[result]);
      result.replaceAllUsesExcept(total, total);
    }
    for (Operation *op : bypassed)
      op->getResult(0).replaceAllUsesWith(Builder(op).broadcast(
          op->getOperand(matchConstant(op->getOperand(0)) == 0.0),
          shapeOf(op->getResult(0))));
  }

private:
  /// A weight's gradient may have as many elements by chance.
  bool staysWide(Operation *op) const {
    return !isa<MatmulOp, ReduceOp>(op) && isWide(op->getResult(0));
  }

  IsWide isWide;
  SmallVector<OpOperand *> uses;
  /// The cotangent's share of each value.
  DenseMap<Value, Value> own;
  SmallVector<Operation *> bypassed;
};

} // namespace

bool deferOutput(OutputOp output, IsWide isWide) {
  auto step = output->getParentOfType<FuncOp>();
  CotangentOp cotangent;
  for (CotangentOp each : step.getOps<CotangentOp>())
    if (each.getIndex() == output.getIndex())
      cotangent = each;
  llvm::SetVector<Value> sources;
  CotangentPath path(cotangent, isWide);
  if (!listSources(output.getValue(), isWide, sources) || !path.find(step))
    return false;
  path.separate();

  uint64_t index = 0;
  for (OutputOp each : step.getOps<OutputOp>())
    index = std::max(index, each.getIndex() + 1);
  Builder builder(output), inner(output);
  inner.setInsertionPointToEnd(step->getBlock());
  auto function = FuncOp::create(
      inner, llvm::formatv("output{0}_compute", output.getIndex()).str(),
      nullptr);
  inner.setInsertionPointToEnd(&function.getRegion().emplaceBlock());
  IRMapping mapping;
  for (Value leaf : sources) {
    if (isRemade(leaf, isWide))
      continue;
    OutputOp::create(builder, leaf, index, nullptr, nullptr);
    mapping.map(leaf, InputOp::create(inner, typeOf(leaf), index++, nullptr));
  }
  OutputOp::create(inner, remake(inner, output.getValue(), isWide, mapping), 0,
                   output.getNameAttr(), nullptr);
  output.erase();
  return true;
}

} // namespace dsx
