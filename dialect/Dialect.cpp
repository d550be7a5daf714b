// Registers the dialect and holds the code that TableGen writes for its ops.

#include "dialect/Ops.h"

#include "mlir/IR/Builders.h"

using namespace mlir;

#include "dialect/Dialect.cpp.inc"

#define GET_OP_CLASSES
#include "dialect/Ops.cpp.inc"

namespace dsx {

void DsxDialect::initialize() {
  addAttributesAndTypes();
  addOperations<
#define GET_OP_LIST
#include "dialect/Ops.cpp.inc"
      >();
}

LogicalResult DsxDialect::verifyOperationAttribute(Operation *op,
                                                   NamedAttribute attribute) {
  StringRef name = attribute.getName();
  Attribute value = attribute.getValue();
  if (name == formatAttrName && isa<IntegerAttr>(value)) {
    APInt format = cast<IntegerAttr>(value).getValue();
    if (format == modelFormat)
      return success();
    return emitError(op->getLoc())
           << "this file has model format " << format.getLimitedValue()
           << ", and this dsx reads format " << modelFormat
           << "; upgrade dsx, or export the model again";
  }
  auto type = dyn_cast<TypeAttr>(value);
  bool isNarrow = type && isa<Float16Type, BFloat16Type>(type.getValue());
  bool known =
      (name == precisionAttrName && isNarrow) ||
      (name == meshAttrName && isa<MeshAttr>(value)) ||
      (name == phaseAttrName && isa<StringAttr>(value)) ||
      (name == optionsAttrName && isa<DictionaryAttr>(value)) ||
      (name == remarksAttrName && isa<ArrayAttr>(value)) ||
      (name == memoryPlanAttrName && isa<DenseI64ArrayAttr>(value)) ||
      (name == hostRanksAttrName && isa<IntegerAttr>(value) &&
       cast<IntegerAttr>(value).getType().isSignlessInteger(64)) ||
      (llvm::is_contained({localGradientsAttrName, keepsDeferredAttrName,
                           reproducibleAttrName, samplesAttrName},
                          name) &&
       isa<UnitAttr>(value));
  bool pins = (name == transposedAttrName && isa<DenseI64ArrayAttr>(value)) ||
              (name == streamAttrName && isa<IntegerAttr>(value) &&
               cast<IntegerAttr>(value).getType().isSignlessInteger(64));
  if (isa<ModuleOp>(op) ? known : pins)
    return success();
  return emitError(op->getLoc())
         << "unexpected attribute " << name << " = " << value;
}

LogicalResult expectTensor(Operation *op, StringRef what, Value value,
                           ArrayRef<Size> shape, Type element) {
  if (shapeOf(value) == shape && elementOf(value) == element)
    return success();
  TensorType expected = typeOf(value).withShape(shape).withElementType(element);
  return op->emitOpError() << "needs " << what << " of type "
                           << describe(expected) << ", not "
                           << describe(value.getType());
}

LogicalResult expectRank(Operation *op, StringRef what, Value value,
                         int64_t rank) {
  if (typeOf(value).getRank() == rank)
    return success();
  return op->emitOpError() << "needs " << what << " with " << rank
                           << " dimensions, not " << describe(value.getType());
}

LogicalResult expectLike(Operation *op, StringRef what, Value value,
                         TensorType like) {
  return expectTensor(op, what, value, like.getShape(), like.getElementType());
}

} // namespace dsx
