// Reads the operands of an optimizer's op, and gives its results their types.

#include "passes/lower/Update.h"

using namespace mlir;

namespace dsx {

Type computeType(Value tensor) {
  Type element = elementOf(tensor);
  return element.isF64() ? element : Float32Type::get(tensor.getContext());
}

Update::Update(Builder &builder, Operation *op)
    : element(computeType(op->getOperand(2))), builder(builder), op(op) {
  Value all = op->getOperand(0);
  for (int64_t index = 0; Size(index) != shapeOf(all)[0]; ++index)
    settings.push_back(
        {&builder, builder.reshape(builder.slice(all, 0, index, 1), {})});
}

Term Update::reduceAll(StringRef kind, Term term) const {
  Value own =
      builder.reduce(kind, term.value,
                     llvm::to_vector(llvm::seq(typeOf(term.value).getRank())));
  own = builder.reshape(own, {1});
  own = builder.reinterpret(own, typeOf(own).withLayout({}));
  for (AxisLayout layout : typeOf(op->getOperand(2)).getLayout()) {
    // A stage has all of a parameter, or nothing.
    if (layout.axis == pipelineAxis)
      continue;
    TensorType all =
        typeOf(own).withShape({getMesh(op).getAxisSize(layout.axis)});
    own = builder.collective<AllGatherOp>(
        builder.relay(own, {layout.axis, LayoutKind::Split}), layout.axis, all);
    own = builder.reduce(kind, own, {0});
  }
  return {&builder, own};
}

SmallVector<Value> Update::finish(ArrayRef<Term> results) const {
  SmallVector<Value> values;
  for (auto [result, old] : llvm::zip(results, op->getResults()))
    values.push_back(
        builder.reinterpret(result.to(elementOf(old)).value, typeOf(old)));
  return values;
}

} // namespace dsx
