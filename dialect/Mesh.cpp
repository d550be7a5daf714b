// Queries on the mesh.

#include "dialect/Ops.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;

namespace dsx {

int64_t MeshAttr::getAxisSize(StringAttr axis) const {
  int64_t size = 1;
  for (StringRef part : llvm::split(axis.getValue(), '.')) {
    const auto *found = llvm::find_if(
        getAxes(), [&](const MeshAxis &known) { return known.name == part; });
    if (found == getAxes().end() || llvm::MulOverflow(size, found->size, size))
      return 0;
  }
  return size;
}

SmallVector<MeshAxis> MeshAttr::getDataAxes() const {
  return llvm::filter_to_vector(getAxes(), [](const MeshAxis &axis) {
    return axis.name != pipelineAxis && !sharesBatch(axis.name);
  });
}

int64_t MeshAttr::getNumDataRanks() const {
  int64_t ranks = 1;
  for (const MeshAxis &axis : getDataAxes())
    ranks *= axis.size;
  return ranks;
}

/// The axes that carry the most come last, so that they stay within a host.
static int orderAxis(const MeshAxis &axis) {
  return llvm::StringSwitch<int>(axis.name)
      .Case(pipelineAxis, 0)
      .Case(replicaAxis, 1)
      .Case(expertAxis, 3)
      .Case(sequenceAxis, 4)
      .Case(tensorAxis, 5)
      .Default(2);
}

MeshAttr MeshAttr::withAxis(StringRef name, int64_t size) const {
  SmallVector<MeshAxis> axes(getAxes());
  llvm::erase_if(axes, [&](const MeshAxis &axis) { return axis.name == name; });
  MeshAxis added{StringAttr::get(getContext(), name), size};
  if (size > 1)
    axes.insert(std::ranges::upper_bound(axes, orderAxis(added), {}, orderAxis),
                added);
  return get(getContext(), axes);
}

StringAttr MeshAttr::getStateAxis(bool ofExperts) const {
  SmallVector<StringRef> parts;
  for (const MeshAxis &axis : getAxes())
    if (!llvm::is_contained({pipelineAxis, replicaAxis, tensorAxis},
                            axis.name.getValue()) &&
        !(ofExperts && axis.name == expertAxis))
      parts.push_back(axis.name);
  return parts.empty() ? StringAttr()
                       : StringAttr::get(getContext(), llvm::join(parts, "."));
}

MeshAttr getMesh(Operation *op) {
  Operation *module = isa<ModuleOp>(op) ? op : op->getParentOfType<ModuleOp>();
  if (auto mesh = module->getAttrOfType<MeshAttr>(meshAttrName))
    return mesh;
  return MeshAttr::get(op->getContext(), {});
}

} // namespace dsx
