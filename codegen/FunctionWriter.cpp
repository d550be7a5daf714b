// Writes the instructions for each op. Views become strides, and a copy appears
// only where a value could not be computed in the place that needs it.

#include "codegen/FunctionWriter.h"

#include "codegen/BucketWriter.h"
#include "codegen/KernelLibrary.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace dsx {
namespace {

using proto::Binding;
using proto::Condition;

class FunctionWriter : BucketWriter {
public:
  FunctionWriter(FuncOp source, ProgramParts &parts, proto::Function &function)
      : BucketWriter(source, parts, function), source(source) {}

  LogicalResult run() {
    function.set_name(source.getSymName().str());
    if (std::optional<int64_t> rank = source.getPipelineRank())
      function.set_pipeline_rank(static_cast<int32_t>(*rank));
    for (Operation &op : *source.getBody()) {
      begin(&op);
      if (failed(write(&op)))
        return failure();
    }
    writeAssigns();
    markOffloadedBuckets();
    out.finish(placement.storages, parts.activationBuffers.bytes, parts.sizes);
    return success();
  }

private:
  using BucketWriter::emit;

  /// What follows from a value that may not exist runs only when it does.
  void begin(Operation *op) {
    std::optional<int32_t> when;
    for (Value operand : op->getOperands())
      if (auto found = conditions.find(operand); found != conditions.end())
        when = found->second;
    if (when)
      for (Value result : op->getResults())
        conditions[result] = *when;
    out.setOrigin(op->getLoc(), when);
  }

  LogicalResult write(Operation *op) {
    if (op->hasAttr("codec"))
      return op->emitOpError("has a codec; dsx-expand-codecs must run first");
    if (auto among = op->getAttrOfType<DenseI64ArrayAttr>("among");
        among && !parts.groups.contains(llvm::to_vector(among.asArrayRef())))
      return op->emitOpError("must be among the holders of a bucket");
    if (writeActivationCollective(*this, op))
      return success();
    return llvm::TypeSwitch<Operation *, LogicalResult>(op)
        .Case([&](AtenOp aten) {
          proto::Dispatch &action = *compute(op).mutable_dispatch();
          if (auto stream = op->getAttrOfType<IntegerAttr>(streamAttrName)) {
            action.set_stream(stream.getInt());
            function.set_random(true);
          }
          return encodeDispatch(aten, parts.sizes, action);
        })
        .Case([&](SavedOp saved) { return restore(saved); })
        .Case<InputOp, CotangentOp, OutputOp, InputGradOp, SaveOp, LiteralOp,
              BroadcastOp, ReshapeOp, TransposeOp, SliceOp, UnpackOp, ConcatOp,
              FusionOp, MatmulOp, EmbeddingOp, EmbeddingGradOp, AttentionOp,
              AttentionGradOp, RouteOp, DispatchOp, CombineOp, GroupedMatmulOp,
              GroupedMatmulGradOp, MeasureOp, LossScaleOp, ReadOp, PackOp,
              DeferOp, AccumulateOp, AllGatherOp, ReduceScatterOp, ReplicateOp,
              RefreshOp, WaitOp, SendOp, ReceiveOp, AccumulatedOp,
              AccumulateLocalOp, DeferredOp, AllReduceOp, ReinterpretOp,
              StaleOp, StoreOp, CarriedOp, CarryOp, CallBackOp, EagerOp,
              EagerGradOp, ScaledMatmulOp, ScanOp, ScanGradOp, BinWidthOp,
              InspectOp>([&](auto known) {
          emit(known);
          return success();
        })
        .Case([](AssignOp) { return success(); })
        .Default([](Operation *other) {
          return other->emitOpError("has no instruction; the passes that "
                                    "expand and fuse ops must run first");
        });
  }

  // The edges of the function.

  Strided bindValue(Binding::Role role, IntegerAttr index, Value value) {
    return placement.bind(role, index.getInt(), typeOf(value));
  }
  void emit(InputOp op) {
    views[op] = bindValue(Binding::INPUT, op.getIndexAttr(), op);
    placement.storages[views[op].buffer].offloaded = op.getOffloaded();
  }
  void emit(CotangentOp op) {
    views[op] = bindValue(Binding::COTANGENT, op.getIndexAttr(), op);
  }
  void emit(LossScaleOp op) {
    views[op] = placement.bind(Binding::LOSS_SCALE, 0, op.getType());
  }
  void emit(BinWidthOp op) {
    views[op] = placement.bind(Binding::BIN_WIDTH, 0, op.getType());
  }
  void emit(InspectOp op) {
    proto::CallBack &action = *compute(op).mutable_call_back();
    action.set_kind(proto::CallBack::INSPECT);
    action.set_index(static_cast<int32_t>(op.getIndex()));
  }
  void emit(OutputOp op) {
    Strided output =
        bindValue(Binding::OUTPUT, op.getIndexAttr(), op.getValue());
    copy(viewOf(op.getValue()), output);
  }
  void emit(InputGradOp op) {
    copy(viewOf(op.getValue()),
         bindValue(Binding::INPUT_GRAD, op.getIndexAttr(), op.getValue()));
  }
  void emit(ReceiveOp op) {
    views[op] = bindValue(Binding::MESSAGE, op.getIndexAttr(), op);
  }
  void emit(SendOp op) {
    Strided message =
        bindValue(Binding::MESSAGE, op.getIndexAttr(), op.getValue());
    copy(viewOf(op.getValue()), message);
    out.declare(message);
    function.add_sends(static_cast<int32_t>(op.getIndex()));
  }
  void emit(CarriedOp op) {
    views[op] = bindValue(Binding::CARRIED, op.getIndexAttr(), op);
  }
  void emit(CarryOp op) {
    copy(viewOf(op.getValue()),
         bindValue(Binding::CARRIED, op.getIndexAttr(), op.getValue()));
  }
  void emit(LiteralOp op) {
    views[op] = placement.add({.type = op.getType(), .literal = op.getData()});
  }

  /// Moves the storage that the value lies in from the arena to the activation
  /// buffer.
  void emit(SaveOp op) {
    constexpr int64_t alignment = 64, mostStages = 1 << 13;
    Strided view = viewOf(op.getValue());
    const Storage &first = placement.storages[view.buffer];
    // Inputs may be overwritten before the backward runs; outputs are checked.
    if (first.literal ||
        (first.role && first.role != Binding::OUTPUT &&
         first.role != Binding::MESSAGE && first.role != Binding::ACTIVATIONS))
      view = copyOf(view);
    Storage &storage = placement.storages[view.buffer];
    if (!storage.role) {
      storage.role = Binding::ACTIVATIONS;
      // What has a measured size gets an activation buffer of its own.
      std::optional<int64_t> measured = storage.type.findMeasured();
      storage.index = 2 * (measured ? mostStages + *measured : getStage()) +
                      (source.getKind() == "backward" ? 1 : 0);
      storage.offloaded = op.getOffloaded() && !measured;
      storage.filled = false;
      Size &bytes = parts.activationBuffers.bytes[storage.index];
      storage.offset = bytes;
      bytes = bytes + ceilDiv(storage.type.getBytes(), alignment) * alignment;
    }
    parts.activationBuffers.saved[{getStage(), op.getIndex()}] = {storage,
                                                                  view};
  }

  int64_t getStage() { return source.getNumber().value_or(0); }

  LogicalResult restore(SavedOp op) {
    auto found =
        parts.activationBuffers.saved.find({getStage(), op.getIndex()});
    if (found == parts.activationBuffers.saved.end())
      return op.emitOpError("has no dsx.save in @forward");
    Strided view = found->second.view;
    view.buffer = placement.add(found->second.storage).buffer;
    placement.storages[view.buffer].filled = true;
    views[op] = view;
    return expectLike(op, "a result", op, view.getType());
  }

  /// Overwrites inputs last. A new value that itself lies in an input is first
  /// set aside, since that input may be overwritten too.
  void writeAssigns() {
    std::vector<std::tuple<AssignOp, Strided, Strided>> copies;
    for (AssignOp op : source.getOps<AssignOp>()) {
      begin(op);
      Strided from = viewOf(op.getValue());
      Strided to = bindValue(Binding::INPUT, op.getIndexAttr(), op.getValue());
      if (from != to && placement.storages[from.buffer].role == Binding::INPUT)
        from = copyOf(from);
      copies.emplace_back(op, from, to);
    }
    for (auto &[op, from, to] : copies) {
      begin(op);
      copy(from, to);
    }
  }

  // Views.

  void emit(BroadcastOp op) {
    views[op] = viewOf(op.getInput()).broadcast(shapeOf(op));
  }
  void emit(TransposeOp op) {
    views[op] = viewOf(op.getInput()).transpose(op.getPermutation());
  }
  void emit(SliceOp op) {
    views[op] = viewOf(op.getInput())
                    .slice(op.getDim(), op.getStart().getValue(),
                           shapeOf(op)[op.getDim()]);
  }
  void emit(ReshapeOp op) {
    Strided input = viewOf(op.getInput());
    std::optional<Strided> view = input.reshape(shapeOf(op));
    views[op] = view ? *view : copyOf(input).member(0, op.getType());
  }
  void emit(ReinterpretOp op) {
    Strided input = viewOf(op.getInput());
    std::optional<Strided> view = input.reinterpret(op.getType());
    views[op] = view ? *view : copyOf(input).member(0, op.getType());
  }
  void emit(UnpackOp op) {
    views[op] =
        dense(op.getInput()).member(op.getOffsetAttr().getInt(), op.getType());
  }

  // Computation.

  void emit(ConcatOp op) {
    place(op);
    for (auto [input, slot] : llvm::zip(op.getInputs(), placement.getSlots(op)))
      copy(viewOf(input), slot);
  }

  void emit(FusionOp op) {
    SmallVector<Strided> inputs = viewsOf(op.getInputs());
    auto outputs = llvm::map_to_vector(
        op.getResults(), [&](Value result) { return place(result); });
    auto calls = parts.kernels.add(op, inputs, outputs);
    if (Size scratch = calls.front().scratch; scratch != 0)
      outputs.push_back(placement.allocate(TensorType::get(
          op.getContext(), Float64Type::get(op.getContext()), {scratch}, {})));
    bool random =
        !op.getOps<RandomOp>().empty() || !op.getOps<HashOp>().empty();
    for (const KernelCall &call : calls) {
      proto::Launch &launch = *out.add(inputs, outputs).mutable_launch();
      launch.set_symbol(call.symbol);
      for (Size scalar : call.scalars)
        launch.add_scalars(parts.sizes.add(scalar));
      launch.set_work(parts.sizes.add(call.work));
      launch.set_item_size(parts.sizes.add(call.itemSize));
      launch.set_threads(call.threads);
      launch.set_random(random);
      launch.set_combines_parts(call.combinesParts);
    }
    if (random)
      function.set_random(true);
  }

  /// The condition under which `op` adds to the gradients that it writes over.
  std::optional<int32_t> findAddWhen(Operation *op) {
    std::optional<int32_t> bucket = placement.findAccumulatedBucket(op);
    if (!bucket)
      return std::nullopt;
    return out.getCondition(Condition::HAS_GRADIENTS, *bucket);
  }

  void emit(MatmulOp op) {
    proto::Matmul &action = *compute(op).mutable_matmul();
    if (std::optional<int32_t> adds = findAddWhen(op))
      action.set_add_when(*adds);
  }

  void emit(ScaledMatmulOp op) {
    proto::Matmul::Scales &scales =
        *compute(op).mutable_matmul()->mutable_scales();
    scales.set_product(op.getAlpha().convertToDouble());
    scales.set_addend(op.getBeta().convertToDouble());
  }

  template <typename Op>
    requires llvm::is_one_of<Op, ScanOp, ScanGradOp>::value
  void emit(Op op) {
    proto::Scan &action = *compute(op).mutable_scan();
    action.set_backward(std::is_same_v<Op, ScanGradOp>);
    action.set_chunk(static_cast<int32_t>(op.getChunk()));
  }

  void emit(EmbeddingOp op) { compute(op).mutable_embedding(); }

  void emit(EmbeddingGradOp op) {
    Strided table = place(op);
    if (op.getBase())
      copy(viewOf(op.getBase()), table);
    else
      clear(table, findAddWhen(op));
    proto::EmbeddingGrad &action =
        *out.add(viewsOf({op.getGrad(), op.getIndices()}), table)
             .mutable_embedding_grad();
    if (IntegerAttr padding = op.getPaddingAttr())
      action.set_padding(padding.getInt());
  }

  template <typename Op>
  void describeStructure(Op op, proto::Attention &action) {
    if (!op.hasSegments() && !op.hasWindow() && !op.getSoftcap())
      return;
    if (IntegerAttr left = op.getWindowLeftAttr())
      action.set_window_left(left.getInt());
    if (IntegerAttr right = op.getWindowRightAttr())
      action.set_window_right(right.getInt());
    if (FloatAttr cap = op.getSoftcapAttr())
      action.set_softcap(cap.getValueAsDouble());
    action.set_blind_averages(op.getBlindAverages());
    ArrayRef<Size> query = shapeOf(op.getQuery());
    Structure own{
        llvm::to_vector(op.getMasking()),
        {query[0], query[2], shapeOf(op.getKey())[2]},
        {op.getCausalAttr(), op.getWindowLeftAttr(), op.getWindowRightAttr()}};
    if (!llvm::is_contained(structures, own))
      structures.push_back(own);
    action.set_structure(
        static_cast<int32_t>(llvm::find(structures, own) - structures.begin()));
  }

  template <typename Op>
    requires llvm::is_one_of<Op, AttentionOp, AttentionGradOp>::value
  void emit(Op op) {
    proto::Attention &action = *compute(op).mutable_attention();
    action.set_backward(std::is_same_v<Op, AttentionGradOp>);
    action.set_scale(op.getScale().convertToDouble());
    action.set_causal(op.getCausal());
    action.set_some_keys(action.backward() && op.getRing());
    describeStructure(op, action);
    if (ArrayAttr origin = op.getOriginAttr())
      for (SizeAttr size : origin.getAsRange<SizeAttr>())
        action.add_origin(parts.sizes.add(size.getValue()));
    if (FloatAttr dropout = op.getDropoutAttr()) {
      action.set_dropout(dropout.getValueAsDouble());
      action.set_stream(op.getStreamAttr().getInt());
      function.set_random(true);
    }
  }

  template <typename Op>
    requires llvm::is_one_of<Op, EagerOp, EagerGradOp>::value
  void emit(Op op) {
    proto::CallBack &action = *compute(op).mutable_call_back();
    action.set_kind(std::is_same_v<Op, EagerOp> ? proto::CallBack::FORWARD
                                                : proto::CallBack::BACKWARD);
    action.set_index(static_cast<int32_t>(op.getIndex()));
  }

  // Experts.

  proto::Instruction &computeExperts(Operation *op, proto::Experts::Kind kind) {
    proto::Instruction &instruction = compute(op);
    instruction.mutable_experts()->set_kind(kind);
    return instruction;
  }

  void emit(RouteOp op) { computeExperts(op, proto::Experts::ROUTE); }
  void emit(DispatchOp op) { compute(op).mutable_embedding(); }
  void emit(CombineOp op) { computeExperts(op, proto::Experts::COMBINE); }

  void emit(GroupedMatmulOp op) {
    computeExperts(op, proto::Experts::GROUPED_MATMUL);
  }

  void emit(GroupedMatmulGradOp op) {
    computeExperts(op, proto::Experts::GROUPED_MATMUL_GRAD);
  }

  void emit(MeasureOp op) {
    computeExperts(op, proto::Experts::MEASURE)
        .set_measures(static_cast<int32_t>(op.getIndex()));
  }

  /// Attention's segments, lengths and window.
  using Structure =
      std::tuple<SmallVector<Value>, Shape, std::array<Attribute, 3>>;

  FuncOp source;
  std::vector<Structure> structures;
};

} // namespace

LogicalResult writeFunction(FuncOp source, ProgramParts &parts,
                            proto::Function &function) {
  return FunctionWriter(source, parts, function).run();
}

} // namespace dsx
