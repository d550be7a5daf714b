// Queries on types. Their text is in Syntax.cpp.

#include "dialect/Types.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

#define GET_ATTRDEF_CLASSES
#include "dialect/Attributes.cpp.inc"

#define GET_TYPEDEF_CLASSES
#include "dialect/Types.cpp.inc"

namespace dsx {

void DsxDialect::addAttributesAndTypes() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "dialect/Attributes.cpp.inc"
      >();
  addTypes<
#define GET_TYPEDEF_LIST
#include "dialect/Types.cpp.inc"
      >();
}

int64_t TensorType::getElementBytes() const {
  if (auto complex = mlir::dyn_cast<ComplexType>(getElementType()))
    return complex.getElementType().getIntOrFloatBitWidth() / 4;
  return (getElementType().getIntOrFloatBitWidth() + 7) / 8;
}

Size TensorType::getNumElements() const { return product(getShape()); }

int64_t TensorType::getMostElements() const {
  return getNumElements().evaluate([](int64_t) { return 0; });
}

std::optional<int64_t> TensorType::findMeasured() const {
  for (Size size : getShape())
    if (std::optional<int64_t> found = size.findMeasured())
      return found;
  return std::nullopt;
}

Size TensorType::getBytes() const {
  return getNumElements() * getElementBytes();
}

AxisLayout TensorType::getLayout(StringAttr axis) const {
  for (const AxisLayout &layout : getLayout())
    if (layout.axis == axis)
      return layout;
  return {axis, LayoutKind::Replicated};
}

TensorType TensorType::withShape(ArrayRef<Size> shape) const {
  return get(getContext(), getElementType(), shape, getLayout());
}

TensorType TensorType::withElementType(Type type) const {
  return get(getContext(), type, getShape(), getLayout());
}

TensorType TensorType::withLayout(ArrayRef<AxisLayout> layout) const {
  return get(getContext(), getElementType(), getShape(), layout);
}

TensorType TensorType::withAxis(AxisLayout along) const {
  SmallVector<AxisLayout> layout(getLayout());
  llvm::erase_if(layout,
                 [&](const AxisLayout &old) { return old.axis == along.axis; });
  if (along.kind != LayoutKind::Replicated)
    layout.push_back(along);
  // Sorted, so that one layout has one type.
  llvm::sort(layout, [](const AxisLayout &lhs, const AxisLayout &rhs) {
    return lhs.axis.getValue() < rhs.axis.getValue();
  });
  return withLayout(layout);
}

} // namespace dsx
