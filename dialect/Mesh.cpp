// Queries on the mesh.

#include "dialect/Ops.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;

namespace dsx {

int64_t MeshAttr::getAxisSize(StringAttr axis) const {
  StringRef name = axis.getValue(),
            whole = name.substr(0, name.find_first_of("%/"));
  int64_t size = 1;
  for (StringRef part : llvm::split(whole, '.')) {
    const auto *found = llvm::find_if(
        getAxes(), [&](const MeshAxis &known) { return known.name == part; });
    if (found == getAxes().end() || llvm::MulOverflow(size, found->size, size))
      return 0;
  }
  if (whole == name)
    return size;
  int64_t inHost = 0;
  if (name.drop_front(whole.size() + 1).getAsInteger(10, inHost) ||
      inHost < 1 || size % inHost != 0)
    return 0;
  return name[whole.size()] == '%' ? inHost : size / inHost;
}

std::optional<std::pair<StringAttr, StringAttr>>
MeshAttr::findLevels(StringAttr axis, int64_t hostRanks) const {
  int64_t inHost = 1, left = std::max<int64_t>(hostRanks, 1);
  for (const MeshAxis &each : llvm::reverse(getAxes())) {
    int64_t inside = std::min(left, each.size);
    // A host that ends inside an axis gives the ranks groups of unequal sizes.
    if (left % inside != 0 || each.size % inside != 0)
      return std::nullopt;
    left /= inside;
    if (llvm::is_contained(llvm::split(axis.getValue(), '.'),
                           each.name.getValue()))
      inHost *= inside;
  }
  if (inHost == 1 || inHost == getAxisSize(axis))
    return std::nullopt;
  auto name = [&](StringRef mark) {
    return StringAttr::get(getContext(),
                           axis.getValue() + mark + Twine(inHost));
  };
  return std::pair(name("%"), name("/"));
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

StringAttr MeshAttr::getWorldAxis() const {
  auto names = llvm::map_to_vector(
      getAxes(), [](const MeshAxis &axis) { return axis.name.getValue(); });
  return names.empty() ? StringAttr()
                       : StringAttr::get(getContext(), llvm::join(names, "."));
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

SmallVector<Levels> listLevels(ModuleOp module) {
  auto hostRanks = module->getAttrOfType<IntegerAttr>(hostRanksAttrName);
  MeshAttr mesh = getMesh(module);
  SmallVector<Levels> found;
  for (StringAttr axis : {mesh.getStateAxis(/*ofExperts=*/false),
                          mesh.getStateAxis(/*ofExperts=*/true),
                          StringAttr::get(module.getContext(), replicaAxis)})
    if (hostRanks && axis && (found.empty() || found.back().whole != axis))
      if (auto names = mesh.findLevels(axis, hostRanks.getInt()))
        found.push_back({axis, names->first, names->second});
  return found;
}

MeshAttr getMesh(Operation *op) {
  Operation *module = isa<ModuleOp>(op) ? op : op->getParentOfType<ModuleOp>();
  if (auto mesh = module->getAttrOfType<MeshAttr>(meshAttrName))
    return mesh;
  return MeshAttr::get(op->getContext(), {});
}

} // namespace dsx
