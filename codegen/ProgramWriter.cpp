// Writes a program's interface, then its functions, then their kernels.

#include "codegen/ProgramWriter.h"

#include "codegen/FunctionWriter.h"
#include "codegen/KernelLibrary.h"
#include "codegen/OptimizerState.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace dsx {
namespace {

/// A declaration as a later module should have it.
template <typename Op>
std::string printFixed(OwningOpRef<Op> copy) {
  copy->setFixed(true);
  std::string text;
  llvm::raw_string_ostream out(text);
  (*copy)->print(out, OpPrintingFlags().assumeVerified().useLocalScope());
  return text + "\n";
}

/// There, the bucket is not yet split.
std::string printLayout(BucketOp bucket) {
  BucketOp copy = bucket.clone();
  copy.setType(bucket.getWholeType());
  return printFixed<BucketOp>(copy);
}

/// Without names and turns, so that it is the same for blocks that are alike.
std::string printDeclaration(BucketOp bucket) {
  BucketOp copy = bucket.clone();
  mlir::Builder builder(bucket.getContext());
  SmallVector<Attribute> members;
  for (size_t index = 0; index < bucket.getMembers().size(); ++index)
    members.push_back(FlatSymbolRefAttr::get(
        builder.getStringAttr("member" + std::to_string(index))));
  copy.setSymName("bucket");
  copy.setMembersAttr(builder.getArrayAttr(members));
  copy.removeTurnsAttr();
  copy.setType(bucket.getWholeType());
  return printFixed<BucketOp>(copy);
}

void writeSplit(SplitAttr source, const proto::Interface &interface,
                proto::Bucket::Split &split) {
  split.set_axis(findAxis(interface, source.getAxis()).value_or(0));
  split.set_dim(static_cast<int32_t>(source.getDim()));
  split.set_repeats(source.getRepeats().getConstant().value_or(0));
  for (const Segment &segment : source.getSegments()) {
    split.add_counts(segment.count.getConstant().value_or(0));
    split.add_granules(segment.granule.getConstant().value_or(0));
  }
}

void writeBucket(BucketOp source, SymbolTable &symbols,
                 proto::Interface &interface) {
  proto::Bucket &bucket = *interface.add_buckets();
  TensorType type = source.getWholeType();
  bucket.set_type(encodeElement(type.getElementType()).value_or(proto::F32));
  bucket.set_elements(type.getNumElements().getConstant().value_or(0));
  Type gathered = source.getGatheredType().getElementType();
  if (source.hasCopy())
    bucket.set_copy_type(encodeElement(gathered).value_or(proto::F32));
  else
    bucket.set_resident(source.getResident());
  if (source.getNarrowed())
    bucket.set_narrowed_type(encodeElement(gathered).value_or(proto::F32));
  if (StringAttr axis = source.getSplitAxis())
    bucket.set_axis(findAxis(interface, axis).value_or(0));
  for (int64_t rank : source.getHolders())
    bucket.add_holders(static_cast<int32_t>(rank));
  bucket.set_declaration(printDeclaration(source));
  bucket.set_accumulated(source.getAccumulated());
  bucket.set_trained(source.isTrained(symbols));
  bool weights = source.getWeightsOffloaded(),
       gradients = source.getGradientsOffloaded();
  for (auto [role, offloaded] :
       {std::pair{proto::Binding::WEIGHTS,
                  weights || (gradients && source.hasCopy())},
        {proto::Binding::WEIGHT_COPY, weights},
        {proto::Binding::GRADIENTS, gradients}})
    if (offloaded)
      bucket.add_offloaded(role);
  for (auto [index, name, offset] :
       llvm::enumerate(source.getMembers().getAsValueRange<FlatSymbolRefAttr>(),
                       source.getOffsets())) {
    proto::Bucket::Member &member = *bucket.add_members();
    member.set_name(name.str());
    member.set_start(offset);
    if (auto parameter = symbols.lookup<ParameterOp>(name))
      member.set_elements(parameter.getOwnType().getMostElements());
    if (ArrayAttr splits = source.getSplitsAttr())
      for (Attribute split : cast<ArrayAttr>(splits[index]))
        writeSplit(cast<SplitAttr>(split), interface, *member.add_splits());
  }
}

/// These follow from the axes alone, so all programs of a model number them
/// alike.
void writeMesh(ModuleOp module, proto::Interface &interface) {
  MeshAttr mesh = getMesh(module);
  for (const MeshAxis &source : mesh.getAxes()) {
    proto::MeshAxis &axis = *interface.add_mesh();
    axis.set_name(source.name.str());
    axis.set_ranks(static_cast<int32_t>(source.size));
  }
  auto addJoint = [&](StringAttr name, StringAttr whole,
                      StringAttr within = {}) {
    if (!name || findAxis(interface, name))
      return;
    proto::MeshAxis &joint = *interface.add_mesh();
    joint.set_name(name.str());
    joint.set_ranks(static_cast<int32_t>(mesh.getAxisSize(name)));
    joint.set_host_ranks(within ? static_cast<int32_t>(mesh.getAxisSize(within))
                                : 0);
    joint.set_across_hosts(within && name != within);
    for (StringRef part : llvm::split(whole.getValue(), '.'))
      joint.add_parts(findAxis(interface, part).value_or(0));
  };
  for (bool ofExperts : {false, true})
    addJoint(mesh.getStateAxis(ofExperts), mesh.getStateAxis(ofExperts));
  for (auto [whole, within, across] : listLevels(module)) {
    addJoint(within, whole, within);
    addJoint(across, whole, within);
  }
  addJoint(mesh.getWorldAxis(), mesh.getWorldAxis());
}

/// The ranks that share a bucket between their stages get a mesh entry.
void addGroup(ArrayRef<int64_t> holders, ProgramParts &parts,
              proto::Interface &interface) {
  if (holders.size() < 2 ||
      !parts.groups.try_emplace(llvm::to_vector(holders), interface.mesh_size())
           .second)
    return;
  proto::MeshAxis &group = *interface.add_mesh();
  group.set_name(
      llvm::formatv("{0}[{1}]", pipelineAxis,
                    llvm::make_range(holders.begin(), holders.end())));
  group.set_ranks(static_cast<int32_t>(holders.size()));
  group.mutable_among()->Assign(holders.begin(), holders.end());
}

using Step = proto::Schedule::Step;

void addStep(Step::Kind kind, const ScheduleEntry &entry, int64_t stage,
             int64_t peer, proto::Schedule &schedule) {
  const char *function = entry.work == 'F'   ? "forward"
                         : entry.work == 'B' ? "backward"
                                             : "weight_grad";
  Step &step = *schedule.add_steps();
  step.set_kind(kind);
  step.set_function(function + std::to_string(stage));
  step.set_micro_batch(entry.microBatch);
  step.set_peer(static_cast<int32_t>(peer));
}

/// A schedule leaves it unsaid that work waits for its message; a program says
/// so.
void addSteps(const ScheduleEntry &entry, ArrayRef<int64_t> ranks,
              proto::Schedule &schedule) {
  int64_t stage = entry.stage, next = entry.getNextStage();
  if (entry.action == ScheduleEntry::Action::Send)
    return addStep(Step::SEND, entry, stage, ranks[next], schedule);
  if (entry.action == ScheduleEntry::Action::Receive)
    return addStep(Step::RECEIVE, entry, stage, ranks[stage], schedule);
  int64_t source = 2 * stage - next;
  if (entry.work != 'W' && source >= 0 && source < std::ssize(ranks) &&
      ranks[source] != ranks[stage])
    addStep(Step::WAIT, entry, source, ranks[source], schedule);
  addStep(Step::CALL, entry, stage, ranks[stage], schedule);
}

std::string describeStages(PipelineOp pipeline, int64_t rank) {
  std::string text;
  for (auto [stage, start] :
       llvm::enumerate(pipeline.getStarts().getAsValueRange<StringAttr>()))
    if (pipeline.getRanks()[stage] == rank)
      text += (text.empty() ? "stage " : " and stage ") +
              std::to_string(stage) + (start.empty() ? "" : " from ") +
              start.str();
  return text;
}

void writeSchedules(PipelineOp pipeline, proto::Interface &interface) {
  for (int64_t rank = 0; rank < pipeline.getNumRanks(); ++rank)
    interface.add_schedules()->set_stages(describeStages(pipeline, rank));
  for (ScheduleOp row : pipeline->getBlock()->getOps<ScheduleOp>()) {
    proto::Schedule &schedule =
        *interface.mutable_schedules(static_cast<int>(row.getRank()));
    schedule.set_timeline(row.getTimeline().str());
    schedule.set_idle_percent(static_cast<int32_t>(row.getIdlePercent()));
    for (const ScheduleEntry &entry :
         row.parseSteps().value_or(std::vector<ScheduleEntry>()))
      addSteps(entry, pipeline.getRanks(), schedule);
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
    auto send = dyn_cast<SendOp>(op);
    if (auto weight =
            send ? send.getValue().getDefiningOp<UnpackOp>() : nullptr)
      places
          ["a weight is sent to a stage that the first call did not use it in"]
              .push_back(NameLoc::get(weight.getTargetAttr().getAttr()));
    if (auto aten = dyn_cast<AtenOp>(op);
        aten && aten.getOp() != "aten::_scaled_mm")
      places[aten.getOp().str() + " runs in libtorch, unfused"].push_back(
          op->getLoc());
  });
  for (auto &[remark, locations] : places) {
    std::string text = remark + ": " + describe(locations.front());
    if (locations.size() > 1)
      text += " and " + std::to_string(locations.size() - 1) + " more";
    interface.add_remarks(text);
  }
  if (auto noted = module->getAttrOfType<ArrayAttr>(remarksAttrName))
    for (auto remark :
         llvm::make_filter_range(noted, llvm::IsaPred<StringAttr>))
      interface.add_remarks(cast<StringAttr>(remark).str());
}

void writeInspection(InspectOp source, proto::Inspection &inspection) {
  inspection.set_op(source.getOp().str());
  inspection.set_name(source.getName().value_or("").str());
  inspection.mutable_sources()->Assign(source.getSources().begin(),
                                       source.getSources().end());
  inspection.set_axis(source.getAxis().value_or("").str());
  inspection.set_elementwise(source.getElementwise());
  inspection.set_moves(source.getMoves());
  if (IntegerAttr dim = source.getBatchDimAttr())
    inspection.set_batch_dim(dim.getInt());
  inspection.set_flattened(source.getFlattened());
  inspection.set_text(source.getText().value_or("").str());
  Origin origin(source.getLoc());
  inspection.set_module(origin.module.str());
  inspection.set_file(origin.file.str());
  inspection.set_line(static_cast<int32_t>(origin.line));
  inspection.set_backward(origin.backward);
}

void writeInterface(ModuleOp module, ProgramParts &parts,
                    proto::Interface &interface) {
  writeMesh(module, interface);
  if (PipelineOp pipeline = findPipeline(module)) {
    interface.set_pipeline(printFixed<PipelineOp>(pipeline.clone()));
    interface.set_layout(interface.pipeline());
    writeSchedules(pipeline, interface);
  }
  for (BucketOp bucket : module.getOps<BucketOp>()) {
    addGroup(bucket.getHolders(), parts, interface);
    parts.bucketNumbers[bucket.getSymName()] = interface.buckets_size();
    writeBucket(bucket, parts.symbols, interface);
    interface.mutable_layout()->append(printLayout(bucket));
  }
  estimateOptimizer(module, parts.symbols, interface);
  interface.set_keeps_deferred(module->hasAttr(keepsDeferredAttrName));
  writeRemarks(module, interface);
  module.walk([&](InspectOp op) {
    auto index = static_cast<int32_t>(op.getIndex());
    writeInspection(op, (*interface.mutable_inspections())[index]);
  });
  if (auto plan = module->getAttrOfType<DenseI64ArrayAttr>(memoryPlanAttrName))
    llvm::copy(plan.asArrayRef(),
               RepeatedFieldBackInserter(interface.mutable_memory_plan()));
  interface.set_replicated(
      !findAxis(interface, expertAxis) &&
      llvm::none_of(interface.buckets(), [](const proto::Bucket &bucket) {
        return bucket.has_axis();
      }));
}

} // namespace

FailureOr<proto::Program> writeProgram(ModuleOp module,
                                       const CodegenOptions &options) {
  proto::Program program;
  KernelLibrary kernels(options);
  ProgramParts parts{SymbolTable(module),
                     *program.mutable_interface(),
                     SizeTable(program),
                     kernels,
                     options.target.chip.empty(),
                     {},
                     {},
                     {}};
  writeInterface(module, parts, *program.mutable_interface());
  for (FuncOp function : module.getOps<FuncOp>())
    if (failed(writeFunction(function, parts, *program.add_functions())))
      return failure();
  if (llvm::Error error = kernels.compileInto(program))
    return emitError(module.getLoc(), llvm::toString(std::move(error)));
  return program;
}

} // namespace dsx
