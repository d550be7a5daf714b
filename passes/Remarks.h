// What passes tell the user, through dsx.explain.

#pragma once

#include "dialect/Ops.h"

namespace dsx {

inline void addRemark(mlir::ModuleOp module, const llvm::Twine &text) {
  llvm::SmallVector<mlir::Attribute> remarks;
  if (auto earlier = module->getAttrOfType<mlir::ArrayAttr>(remarksAttrName))
    remarks.assign(earlier.getValue());
  remarks.push_back(mlir::StringAttr::get(module.getContext(), text));
  module->setAttr(remarksAttrName,
                  mlir::ArrayAttr::get(module.getContext(), remarks));
}

/// One remark for all of `places`, if there are any, which names the first.
inline void addRemark(mlir::ModuleOp module, const llvm::Twine &text,
                      llvm::ArrayRef<mlir::Location> places) {
  if (places.empty())
    return;
  std::string more = places.size() > 1
                         ? " and " + std::to_string(places.size() - 1) + " more"
                         : "";
  addRemark(module, text + ": " + describe(places.front()) + more);
}

} // namespace dsx
