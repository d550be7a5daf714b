// Writes options into a module, and reads them back.

#include "passes/RecordedOptions.h"

#include "dialect/Limits.h"
#include "dialect/Ops.h"
#include "options/Checks.h"
#include "options/Fields.h"

using namespace mlir;

namespace dsx {

DictionaryAttr recordOptions(const proto::Options &options,
                             MLIRContext *context) {
  NamedAttrList values;
  std::vector<const Field *> given;
  proto::Options::GetReflection()->ListFields(options, &given);
  for (const Field *field : given)
    if (std::string text = printField(options, field);
        getAbout(field).recorded() &&
        (!field->has_default_value() || text != printField({}, field)))
      values.set(field->name(), StringAttr::get(context, text));
  return values.getDictionary(context);
}

LogicalResult resumeOptions(ModuleOp module, ArrayRef<StringRef> done,
                            proto::Options &options) {
  auto earlier = module->getAttrOfType<DictionaryAttr>(optionsAttrName);
  DictionaryAttr given = recordOptions(options, module.getContext());
  if (!earlier || earlier == given)
    return success();
  if (!given.empty()) {
    if (module.getOps<BucketOp>().empty() &&
        llvm::none_of(listFields(), [&](const Field *field) {
          return llvm::is_contained(done, getAbout(field).phase()) &&
                 earlier.get(field->name()) != given.get(field->name());
        }))
      return success();
    return emitError(module.getLoc())
           << "this dump was made with " << earlier << ", not " << given
           << "; pass no options, or start from an earlier dump";
  }
  bool parses = llvm::all_of(earlier, [&](NamedAttribute entry) {
    const Field *field =
        proto::Options::descriptor()->FindFieldByName(entry.getName().str());
    auto text = dyn_cast<StringAttr>(entry.getValue());
    return field && text && parseField(text.str(), field, options);
  });
  if (!parses || findOptionsError(options) || options.dp() > limits::ranks)
    return emitError(module.getLoc(), "these are not valid options: ")
           << earlier;
  return success();
}

} // namespace dsx
