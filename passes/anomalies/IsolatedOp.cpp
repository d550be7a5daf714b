// Copies an op without its layouts. Its sizes may depend on the rank or have
// been measured, so each becomes a symbol.

#include "passes/anomalies/IsolatedOp.h"

#include "mlir/IR/Builders.h"

using namespace mlir;

namespace dsx {

IsolatedOp isolate(Operation *op) {
  IsolatedOp result;
  auto rename = [&](Size size) {
    if (size.getConstant())
      return size;
    if (!llvm::is_contained(result.symbols, size))
      result.symbols.push_back(size);
    return Size::symbol(llvm::find(result.symbols, size) -
                        result.symbols.begin());
  };
  auto retype = [&](Value value) {
    return typeOf(value).withLayout({}).withShape(
        llvm::map_to_vector(shapeOf(value), rename));
  };
  AttrTypeReplacer sizes;
  sizes.addReplacement([&](SizeAttr size) {
    return std::pair<Attribute, WalkResult>(
        SizeAttr::get(size.getContext(), rename(size.getValue())),
        WalkResult::skip());
  });

  ImplicitLocOpBuilder builder(op->getLoc(), op->getContext());
  OwningOpRef<ModuleOp> module = ModuleOp::create(builder.getUnknownLoc());
  (*module)->setAttr(formatAttrName, builder.getI64IntegerAttr(modelFormat));
  builder.setInsertionPointToEnd(module->getBody());
  auto function = FuncOp::create(builder, "step", nullptr);
  builder.setInsertionPointToEnd(&function.getRegion().emplaceBlock());
  SmallVector<Value> operands;
  for (auto [index, operand] : llvm::enumerate(op->getOperands()))
    operands.push_back(InputOp::create(builder, retype(operand), index,
                                       /*name=*/nullptr));
  auto attributes =
      cast<DictionaryAttr>(sizes.replace(op->getAttrDictionary()));
  Operation *copy = builder.OpBuilder::create(
      op->getLoc(), op->getName().getIdentifier(), operands,
      llvm::to_vector_of<Type>(llvm::map_range(op->getResults(), retype)),
      attributes.getValue());
  for (OpResult value : copy->getResults())
    OutputOp::create(builder, value, value.getResultNumber(), /*name=*/nullptr,
                     /*splits=*/nullptr);
  llvm::raw_string_ostream out(result.text);
  (*module)->print(out, OpPrintingFlags().assumeVerified());
  return result;
}

} // namespace dsx
