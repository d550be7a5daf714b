// Verifiers and queries of the ops on parameters and buckets.

#include "dialect/Ops.h"

using namespace mlir;

namespace dsx {
namespace {

/// The declaration that `name` refers to, or null after an error.
template <typename Declaration>
Declaration resolve(Operation *op, SymbolTableCollection &symbols,
                    FlatSymbolRefAttr name) {
  auto found = symbols.lookupSymbolIn<Declaration>(
      op->getParentOfType<ModuleOp>(), name);
  if (!found)
    op->emitOpError() << "names " << name << ", which is not a "
                      << Declaration::getOperationName();
  return found;
}

BucketOp resolveCopied(Operation *op, SymbolTableCollection &symbols,
                       FlatSymbolRefAttr name) {
  auto bucket = resolve<BucketOp>(op, symbols, name);
  if (!bucket || bucket.hasCopy())
    return bucket;
  op->emitOpError("needs a bucket that is `resident` and `copied`");
  return nullptr;
}

/// Checks that `value` has the shape and element type of parameter `name`: as
/// it is read if `op` yields the value, otherwise as it is stored.
LogicalResult expectParameter(Operation *op, SymbolTableCollection &symbols,
                              FlatSymbolRefAttr name, Value value) {
  auto parameter = resolve<ParameterOp>(op, symbols, name);
  if (!parameter)
    return failure();
  TensorType type = parameter.getOwnType();
  return expectLike(op, "a tensor", value,
                    value.getDefiningOp() == op ? getComputeType(op, type)
                                                : type);
}

LogicalResult verifyStages(Operation *op, DenseI64ArrayAttr attribute) {
  if (!attribute)
    return success();
  ArrayRef<int64_t> stages = attribute;
  PipelineOp pipeline = findPipeline(op);
  // A pipeline that comes later in the file has not been verified yet.
  if (!pipeline || !pipeline.getRanksAttr() || stages.empty() ||
      stages.front() < 0 || stages.back() >= pipeline.getNumStages() ||
      std::ranges::adjacent_find(stages, std::greater_equal()) != stages.end())
    return op->emitOpError("needs stages of a dsx.pipeline, in rising order");
  return success();
}

LogicalResult verifySplits(Operation *op, TensorType whole, ArrayAttr splits) {
  if (!splits)
    return success();
  Shape shape(whole.getShape());
  for (SplitAttr split : splits.getAsRange<SplitAttr>()) {
    if (failed(expectSplit(op, split, shape)))
      return failure();
    if (llvm::any_of(split.getSegments(), [](const Segment &segment) {
          return segment.reversed || !segment.count.getConstant();
        }))
      return op->emitOpError("cannot store a parameter as ") << split;
    shape = split.getPiece(shape, split.getOwnPlace());
  }
  return success();
}

template <typename Op>
LogicalResult verifyCollecting(Op op, SymbolTableCollection &symbols,
                               Value value) {
  auto bucket = resolve<BucketOp>(op, symbols, op.getBucketAttr());
  if (!bucket)
    return failure();
  if (!bucket.getAccumulated() || !bucket.findOffset(op.getTargetAttr()))
    return op.emitOpError("needs an `accumulated` bucket that holds ")
           << op.getTargetAttr();
  auto parameter = resolve<ParameterOp>(op, symbols, op.getTargetAttr());
  return parameter ? expectLike(op, "a tensor", value, parameter.getOwnType())
                   : failure();
}

} // namespace

TensorType getComputeType(Operation *op, TensorType stored) {
  auto module = op->getParentOfType<ModuleOp>();
  auto narrow =
      module ? module->getAttrOfType<TypeAttr>(precisionAttrName) : nullptr;
  return narrow && stored.getElementType().isF32()
             ? stored.withElementType(narrow.getValue())
             : stored;
}

LogicalResult ParameterOp::verify() {
  bool fixed = llvm::all_of(getType().getShape(), [](Size size) {
    return size.getConstant().has_value();
  });
  if (!fixed || !getType().getLayout().empty())
    return emitOpError("needs fixed sizes and no layout, not ")
           << describe(getType());
  if (getCodec() && (!getFrozen() || getType().getRank() < 2 ||
                     !isa<FloatType>(getType().getElementType()) ||
                     (getCodec() != "int8" && getCodec() != "nf4")))
    return emitOpError("may have the codec int8 or nf4, if it is a frozen "
                       "matrix of floats or a stack of those");
  return failure(failed(verifySplits(*this, getType(), getSplitsAttr())) ||
                 failed(verifyStages(*this, getStagesAttr())));
}

LogicalResult WeightOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return expectParameter(*this, symbols, getTargetAttr(), getResult());
}

void WeightOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  setName(getResult(), getTarget());
}

LogicalResult DequantizeOp::verify() {
  Shape scales(shapeOf(getScales())), codes = scales, weights(shapeOf(*this));
  if (weights.empty() || scales.size() != weights.size() ||
      !elementOf(getCodes()).isInteger(8) || !isa<FloatType>(elementOf(*this)))
    return emitOpError("takes bytes and their scales to rows of floats");
  Size length = isNf4() ? scales.back() * run : weights.back();
  codes.back() = isNf4() ? scales.back() * (run / 2) : length;
  scales.back() = isNf4() ? scales.back() : 1;
  weights = scales;
  weights.back() = length;
  return failure(failed(expectTensor(*this, "codes", getCodes(), codes,
                                     elementOf(getCodes()))) ||
                 failed(expectTensor(*this, "scales", getScales(), scales,
                                     Float32Type::get(getContext()))) ||
                 failed(expectTensor(*this, "a result", getResult(), weights,
                                     elementOf(*this))));
}

LogicalResult GradientOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return expectParameter(*this, symbols, getTargetAttr(), getValue());
}

StringAttr BucketOp::getSplitAxis() {
  ArrayRef<AxisLayout> layout = getType().getLayout();
  return layout.empty() ? StringAttr() : layout.front().axis;
}

TensorType BucketOp::getWholeType() {
  StringAttr axis = getSplitAxis();
  if (!axis)
    return getType();
  Size elements = getType().getShape()[0] * getMesh(*this).getAxisSize(axis);
  return getType().withShape({elements}).withLayout({});
}

TensorType BucketOp::getGatheredType() {
  return getComputeType(*this, getWholeType());
}

bool BucketOp::hasCopy() {
  return getResident() && (getCopied() || getGatheredType() != getWholeType());
}

std::optional<int64_t> BucketOp::findOffset(FlatSymbolRefAttr member) {
  for (auto [name, offset] : llvm::zip(getMembers(), getOffsets()))
    if (name == member)
      return offset;
  return std::nullopt;
}

SmallVector<int64_t> BucketOp::getHolders() {
  SmallVector<int64_t> holders;
  for (int64_t stage : getStages().value_or(ArrayRef<int64_t>()))
    holders.push_back(findPipeline(*this).getRanks()[stage]);
  llvm::sort(holders);
  holders.erase(llvm::unique(holders), holders.end());
  return holders;
}

bool BucketOp::hasPieces(StringRef axis) {
  ArrayAttr splits = getSplitsAttr();
  return splits && !splits.empty() &&
         findSplit(cast<ArrayAttr>(splits[0]), axis);
}

StringAttr BucketOp::getStateAxis() {
  return getMesh(*this).getStateAxis(hasPieces(expertAxis));
}

SmallVector<StringAttr> BucketOp::getSumAxes() {
  SmallVector<StringAttr> axes;
  bool local = (*this)->getParentOp()->hasAttr(localGradientsAttrName);
  // This one first: after it, only a slice may be left to send.
  if (StringAttr state = getStateAxis(); state && !local)
    axes.push_back(state);
  for (const MeshAxis &axis : llvm::reverse(getMesh(*this).getAxes()))
    if (axis.name == (local ? sequenceAxis : replicaAxis) ||
        (axis.name == tensorAxis && !hasPieces(tensorAxis)))
      axes.push_back(axis.name);
  return axes;
}

TensorType BucketOp::getTermType() {
  TensorType type = getWholeType();
  for (StringAttr axis : getSumAxes())
    type = type.withAxis({axis, LayoutKind::Partial});
  return type;
}

bool BucketOp::isTrained(SymbolTable &symbols) {
  return llvm::any_of(getMembers().getAsValueRange<FlatSymbolRefAttr>(),
                      [&](StringRef member) {
                        return !symbols.lookup<ParameterOp>(member).getFrozen();
                      });
}

bool BucketOp::canNarrow(SymbolTable &symbols) {
  return isSharded() && getGatheredType() != getWholeType() && !getCopied() &&
         !getWeightsOffloaded() && !getGradientsOffloaded() &&
         (getResident() || isTrained(symbols));
}

bool BucketOp::needsReduction() {
  // Experts that no other rank has get no terms, but are scaled like the rest.
  return getMesh(*this).getNumDataRanks() > 1 || !getSumAxes().empty() ||
         getHolders().size() > 1;
}

LogicalResult BucketOp::verify() {
  ArrayRef<AxisLayout> layout = getType().getLayout();
  if (getType().getRank() != 1 || !getType().getShape()[0].getConstant() ||
      layout.size() > 1 ||
      (!layout.empty() && layout.front().kind != LayoutKind::Split))
    return emitOpError("needs one fixed dimension, whole or split once, not ")
           << describe(getType());
  if (getMembers().size() != getOffsets().size())
    return emitOpError("needs one offset for each member");
  if (getSplitsAttr() && getSplitsAttr().size() != getMembers().size())
    return emitOpError("needs splits for each member, or for none");
  if (failed(verifyStages(*this, getStagesAttr())))
    return failure();
  int64_t stages = getStagesAttr() ? getStagesAttr().size() : 1;
  if (getTurnsAttr() && getTurnsAttr().size() != 3 * stages)
    return emitOpError("needs three turns") << (stages > 1 ? " a stage" : "");
  if (getAccumulated() ? !getStagesAttr() : stages > 1)
    return emitOpError("must be `accumulated` if it has several stages, and "
                       "cannot be without any");
  if (getWhole() && (getSplitAxis() || getResident()))
    return emitOpError("is `whole`, so it cannot be split or `resident`");
  if (getSplitAxis() && !getMesh(*this).getAxisSize(getSplitAxis()))
    return emitOpError("is split over an axis that the mesh does not have");
  return success();
}

LogicalResult BucketOp::verifySymbolUses(SymbolTableCollection &symbols) {
  Size room = getWholeType().getShape()[0];
  int64_t end = 0;
  for (auto [index, name, offset] : llvm::enumerate(
           getMembers().getAsRange<FlatSymbolRefAttr>(), getOffsets())) {
    auto parameter = resolve<ParameterOp>(*this, symbols, name);
    if (!parameter)
      return failure();
    ArrayAttr splits = getSplitsAttr();
    splits = splits ? cast<ArrayAttr>(splits[index]) : nullptr;
    if (failed(verifySplits(*this, parameter.getType(), splits)))
      return failure();
    TensorType type = applySplits(parameter.getType(), splits);
    int64_t elements = type.getMostElements();
    if (type.getElementType() != getType().getElementType() || offset < end ||
        offset > room.getConstant().value_or(0) - elements)
      return emitOpError() << "has no room for " << name << ", "
                           << describe(type) << ", at offset " << offset;
    end = offset + elements;
  }
  return success();
}

LogicalResult ReadOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto bucket = resolve<BucketOp>(*this, symbols, getTargetAttr());
  if (!bucket)
    return failure();
  if (getType() == bucket.getType() ||
      (bucket.getResident() && getType() == bucket.getGatheredType()) ||
      (bucket.getNarrowed() &&
       getType() == getComputeType(*this, bucket.getType())))
    return success();
  return emitOpError() << "yields " << describe(bucket.getType()) << ", not "
                       << describe(getType());
}

void ReadOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  setName(getResult(), getTarget());
}

LogicalResult RefreshOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto bucket = resolve<BucketOp>(*this, symbols, getTargetAttr());
  if (!bucket)
    return failure();
  if (!bucket.getResident() || bucket.getSplitAxis() != getAxisAttr() ||
      getType().getPayload() != bucket.getGatheredType())
    return emitOpError("needs a resident bucket split over ")
           << getAxisAttr() << ", and yields all of it";
  return success();
}

LogicalResult StaleOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto bucket = resolveCopied(*this, symbols, getTargetAttr());
  return bucket ? expectLike(*this, "a result", getResult(), bucket.getType())
                : failure();
}

LogicalResult StoreOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto bucket = resolveCopied(*this, symbols, getTargetAttr());
  if (!bucket)
    return failure();
  TensorType whole = bucket.getGatheredType();
  if (getType() != whole || getValue().getType() != whole)
    return emitOpError("takes and yields ") << describe(whole);
  return success();
}

LogicalResult CallBackOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto bucket = resolve<BucketOp>(*this, symbols, getTargetAttr());
  if (!bucket)
    return failure();
  if (getType().getPayload() != bucket.getType() ||
      getInput().getType() != bucket.getType())
    return emitOpError("takes and yields ") << describe(bucket.getType());
  return success();
}

LogicalResult UnpackOp::verify() {
  TensorType bucket = getInput().getType();
  Size room = bucket.getNumElements() - getType().getMostElements();
  int64_t offset = getOffsetAttr().getInt();
  if (bucket.getRank() != 1 || !bucket.getLayout().empty() ||
      bucket.getElementType() != getType().getElementType() || offset < 0 ||
      offset > room.getConstant().value_or(-1))
    return emitOpError() << "cannot find " << describe(getType())
                         << " at offset " << offset << " of "
                         << describe(bucket);
  return success();
}

LogicalResult UnpackOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return expectParameter(*this, symbols, getTargetAttr(), getResult());
}

void UnpackOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  setName(getResult(), getTarget());
}

LogicalResult PackOp::verify() {
  if (getMembers().size() != getInputs().size())
    return emitOpError("needs one member for each operand");
  return success();
}

LogicalResult PackOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto bucket = resolve<BucketOp>(*this, symbols, getTargetAttr());
  if (!bucket)
    return failure();
  ArrayRef<Attribute> rest = bucket.getMembers().getValue();
  for (auto [name, input] :
       llvm::zip(getMembers().getAsRange<FlatSymbolRefAttr>(), getInputs())) {
    rest = rest.drop_front(llvm::find(rest, name) - rest.begin());
    if (rest.empty())
      return emitOpError() << "needs members of " << getTargetAttr()
                           << " in their order, not " << name;
    if (failed(expectParameter(*this, symbols, name, input)))
      return failure();
  }
  return expectLike(*this, "a result", getResult(), bucket.getWholeType());
}

LogicalResult DeferOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto bucket = resolve<BucketOp>(*this, symbols, getTargetAttr());
  if (!bucket)
    return failure();
  if (getType() != getInput().getType())
    return emitOpError("yields the type of its operand");
  return expectLike(*this, "an operand", getInput(), bucket.getWholeType());
}

LogicalResult AccumulateOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto bucket = resolve<BucketOp>(*this, symbols, getTargetAttr());
  if (!bucket)
    return failure();
  if (getValue().getType() == bucket.getType())
    return success();
  InFlightDiagnostic error = emitOpError();
  error << "gets " << describe(getValue().getType()) << " for a bucket of "
        << describe(bucket.getType())
        << "; gradients must be reduced once over each axis";
  error.attachNote(bucket.getLoc()) << "the bucket is declared here";
  return error;
}

LogicalResult AccumulatedOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyCollecting(*this, symbols, getResult());
}

LogicalResult
AccumulateLocalOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyCollecting(*this, symbols, getValue());
}

LogicalResult DeferredOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto bucket = resolve<BucketOp>(*this, symbols, getTargetAttr());
  if (!bucket)
    return failure();
  return expectLike(*this, "a result", getResult(), bucket.getWholeType());
}

LogicalResult LossScaleOp::verify() {
  return expectTensor(*this, "a result", getResult(), {},
                      Float32Type::get(getContext()));
}

} // namespace dsx
