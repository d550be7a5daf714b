// Writes a program's interface, then its functions, then their kernels.

#include "codegen/ProgramWriter.h"

#include "codegen/FunctionWriter.h"
#include "codegen/KernelLibrary.h"

using namespace mlir;

namespace dsx {
namespace {

/// The bucket as a later module should declare it: not yet split, and fixed.
std::string printLayout(BucketOp bucket) {
  OwningOpRef<BucketOp> copy = bucket.clone();
  copy->setType(bucket.getWholeType());
  copy->setFixed(true);
  std::string text;
  llvm::raw_string_ostream out(text);
  (*copy)->print(out, OpPrintingFlags().assumeVerified().useLocalScope());
  return text + "\n";
}

void writeBucket(BucketOp source, proto::Bucket &bucket) {
  TensorType type = source.getWholeType();
  bucket.set_type(encodeElement(type.getElementType()).value_or(proto::F32));
  bucket.set_elements(type.getNumElements().getConstant().value_or(0));
  Type gathered = source.getGatheredType().getElementType();
  if (source.getResident() && gathered != type.getElementType())
    bucket.set_copy_type(encodeElement(gathered).value_or(proto::F32));
  else
    bucket.set_resident(source.getResident());
  for (auto [index, axis] : llvm::enumerate(getMesh(source).getAxes()))
    if (axis.name == source.getSplitAxis())
      bucket.set_axis(static_cast<int32_t>(index));
  for (auto [name, offset] :
       llvm::zip(source.getMembers().getAsValueRange<FlatSymbolRefAttr>(),
                 source.getOffsets())) {
    proto::Bucket::Member &member = *bucket.add_members();
    member.set_name(name.str());
    member.set_start(offset);
  }
}

/// One line for each kind of slow path, with the first place that takes it.
void writeRemarks(ModuleOp module, proto::Interface &interface) {
  std::map<std::string, SmallVector<Location>> places;
  module.walk([&](Operation *op) {
    auto attention = dyn_cast<AttentionOp>(op);
    Value mask = attention ? attention.getMask() : Value();
    if (mask && shapeOf(mask)[2] != 1 && shapeOf(mask)[3] != 1)
      places["attention has a dense mask"].push_back(op->getLoc());
    if (auto aten = dyn_cast<AtenOp>(op))
      places[aten.getOp().str() + " runs in libtorch, unfused"].push_back(
          op->getLoc());
  });
  for (auto &[remark, locations] : places) {
    std::string text = remark + ": " + describe(locations.front());
    if (locations.size() > 1)
      text += " and " + std::to_string(locations.size() - 1) + " more";
    interface.add_remarks(text);
  }
}

void writeInterface(ModuleOp module, ProgramParts &parts,
                    proto::Interface &interface) {
  for (const MeshAxis &source : getMesh(module).getAxes()) {
    proto::MeshAxis &axis = *interface.add_mesh();
    axis.set_name(source.name.str());
    axis.set_ranks(static_cast<int32_t>(source.size));
  }
  for (BucketOp bucket : module.getOps<BucketOp>()) {
    parts.bucketNumbers[bucket.getSymName()] = interface.buckets_size();
    writeBucket(bucket, *interface.add_buckets());
    interface.mutable_layout()->append(printLayout(bucket));
  }
  interface.set_keeps_deferred(module->hasAttr(keepsDeferredAttrName));
  writeRemarks(module, interface);
}

} // namespace

FailureOr<proto::Program> writeProgram(ModuleOp module,
                                       const CodegenOptions &options) {
  proto::Program program;
  KernelLibrary kernels(options);
  ProgramParts parts{SymbolTable(module), SizeTable(program), kernels, {}, {}};
  writeInterface(module, parts, *program.mutable_interface());
  for (FuncOp function : module.getOps<FuncOp>())
    if (failed(writeFunction(function, parts, *program.add_functions())))
      return failure();
  if (llvm::Error error = kernels.compileInto(program))
    return emitError(module.getLoc(), llvm::toString(std::move(error)));
  return program;
}

} // namespace dsx
