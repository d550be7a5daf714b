// Encodes before a collective starts, and decodes once it has been awaited.

#include "passes/Passes.h"
#include "passes/compress/Codec.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_EXPANDCODECS
#include "passes/Passes.h.inc"

namespace {

/// How much of LoCo's error lasts from one step to the next.
constexpr double locoMemory = 0.8;

/// Each row as one row of bytes.
Value encodeRows(Builder &builder, Codec codec, Value rows) {
  Value message =
      codec.encode(builder, codec.cut(builder, builder.own(rows),
                                      codec.chooseWidth(shapeOf(rows).back())));
  Shape shape(shapeOf(rows));
  shape.back() = product(shapeOf(message).take_back(2));
  return builder.reshape(message, shape);
}

/// The blocks of rows that had `length` elements.
Value decodeRows(Builder &builder, Codec codec, Value message, Size length) {
  Size blocks = ceilDiv(length, codec.chooseWidth(length));
  Shape shape(shapeOf(message).drop_back());
  shape.append(
      {blocks, divideExactly(shapeOf(message).back(), blocks).value_or(0)});
  return codec.decode(builder, builder.reshape(message, shape));
}

/// Adds up the ranks' terms, which the first dimension counts.
Value addTerms(Builder &builder, Value blocks) {
  return builder.reshape(builder.reduce("sum", blocks, {0}),
                         shapeOf(blocks).drop_front());
}

/// From blocks to the tensor that the uncompressed op gave.
Value finish(Builder &builder, Value blocks, Size length, TensorType type) {
  Value rows = Codec::join(builder, blocks, length, type.getElementType());
  return builder.reinterpret(builder.reshape(rows, type.getShape()), type);
}

/// A tensor like `type` whose rows are those of `message`.
TensorType asMessage(TensorType type, Value message) {
  Shape shape(type.getShape());
  shape.back() = shapeOf(message).back();
  type = type.withShape(shape).withElementType(elementOf(message));
  for (AxisLayout layout : type.getLayout())
    type = type.withAxis({layout.axis, LayoutKind::Varying});
  return type;
}

/// Tells apart the errors of a bucket's hops, alike in all programs of a model.
int64_t numberError(Operation *start) {
  auto module = start->getParentOfType<ModuleOp>();
  MeshAttr mesh = getMesh(module);
  SmallVector<Attribute> axes{mesh.getStateAxis(/*ofExperts=*/false),
                              mesh.getStateAxis(/*ofExperts=*/true)};
  for (const MeshAxis &axis : mesh.getAxes())
    axes.push_back(axis.name);
  for (const Levels &levels : listLevels(module))
    axes.append({levels.within, levels.across});
  auto buckets = module.getOps<BucketOp>();
  int64_t bucket =
      std::distance(buckets.begin(), llvm::find_if(buckets, [&](BucketOp each) {
                      return each.getSymNameAttr() == start->getAttr("label");
                    }));
  int64_t axis = llvm::find(axes, start->getAttr("axis")) - axes.begin();
  return 2 * (bucket * std::ssize(axes) + axis) +
         (isa<AllGatherOp>(start) ? 1 : 0);
}

class Expansion {
public:
  Expansion(Operation *start, Codec codec)
      : start(start), wait(cast<WaitOp>(*start->user_begin())), codec(codec),
        builder(start), attributes(start->getAttrDictionary()),
        axis(start->getAttrOfType<StringAttr>("axis")),
        ranks(countRanks(start)) {
    attributes.erase("codec");
  }

  void run() {
    Value result =
        start->hasAttr("activation") ? moveActivation() : moveBucket();
    wait.replaceAllUsesWith(result);
    wait.erase();
    start->erase();
  }

private:
  /// Sends `message`, and goes on where the collective was awaited.
  Value transmit(StringRef name, Value message, TensorType arrival) {
    SmallVector<Value> operands(start->getOperands());
    operands.front() = message;
    Operation *compressed = builder.OpBuilder::create(
        start->getLoc(), builder.getStringAttr(name), operands,
        TokenType::get(builder.getContext(), arrival), attributes);
    builder.setInsertionPoint(wait);
    return WaitOp::create(builder, arrival, compressed->getResult(0));
  }

  /// Adds the error of earlier steps, and keeps the new one.
  Value feedBack(Value blocks) {
    TensorType type = typeOf(blocks).withElementType(builder.getBF16Type());
    int64_t index = numberError(start);
    Value error = builder.cast(CarriedOp::create(builder, type, index),
                               elementOf(blocks));
    blocks = builder.map<AddOp>(blocks, error);
    Value lost = builder.map<SubOp>(blocks, codec.round(builder, blocks));
    error = builder.map<AddOp>(
        builder.map<MulOp>(error, builder.scalar(locoMemory, error)),
        builder.map<MulOp>(lost, builder.scalar(1 - locoMemory, error)));
    // An overflow costs one step, and must not spoil the later ones.
    error = builder.map<SelectOp>(builder.map<EqOp>(error, error), error,
                                  builder.scalar(0, error));
    CarryOp::create(builder, builder.cast(error, type.getElementType()), index);
    return blocks;
  }

  Value moveBucket() {
    bool gathers = isa<AllGatherOp>(start);
    Value rows = start->getOperand(0);
    // Master weights are rounded once, not through 16 bits.
    if (auto cast = rows.getDefiningOp<CastOp>())
      rows = cast.getInput();
    Size length = ceilDiv(shapeOf(rows)[0], gathers ? 1 : ranks);
    rows = builder.reshape(builder.own(rows), {gathers ? 1 : ranks, length});
    Value blocks = codec.cut(builder, rows, codec.chooseWidth(length));
    if (start->getAttrOfType<StringAttr>("codec") == "loco")
      blocks = feedBack(blocks);
    Value message = codec.encode(builder, blocks);
    TensorType arrival = typeOf(message);
    if (!gathers) {
      message = transmit(AllToAllOp::getOperationName(), message, arrival);
      return finish(builder, addTerms(builder, codec.decode(builder, message)),
                    length, wait.getType());
    }
    Shape shape(arrival.getShape());
    shape[0] = ranks;
    message = transmit(
        AllGatherOp::getOperationName(),
        builder.relay(message, {axis, LayoutKind::Split}),
        arrival.withShape(shape).withAxis({axis, LayoutKind::Replicated}));
    return finish(builder, codec.decode(builder, message), length,
                  wait.getType());
  }

  Value moveActivation() {
    Size length = shapeOf(start->getOperand(0)).back();
    Value message = encodeRows(builder, codec, start->getOperand(0));
    TensorType arrival = asMessage(wait.getType(), message);
    auto scatter = dyn_cast<ReduceScatterOp>(start);
    if (!scatter) {
      message = transmit(start->getName().getStringRef(), message, arrival);
      return finish(builder, decodeRows(builder, codec, message, length),
                    length, wait.getType());
    }
    // The terms are the pieces of a new first dimension, which is made whole.
    SplitAttr to = scatter.getToAttr();
    attributes.set("from", SplitAttr::make({axis, ranks}, 0, {{ranks, 1}}));
    attributes.set("to", to.withDim(to.getDim() + 1));
    Shape shape = padShape(arrival.getShape(), arrival.getRank() + 1);
    shape[0] = ranks;
    message =
        builder.reshape(message, padShape(shapeOf(message), shape.size()));
    message = transmit(AllToAllOp::getOperationName(), message,
                       arrival.withShape(shape));
    return finish(
        builder, addTerms(builder, decodeRows(builder, codec, message, length)),
        length, wait.getType());
  }

  Operation *start;
  WaitOp wait;
  Codec codec;
  Builder builder;
  NamedAttrList attributes;
  StringAttr axis;
  int64_t ranks;
};

/// A message that skips a stage passes through it as it came.
void expandMessages(ArrayRef<std::pair<Operation *, Codec>> ports) {
  DenseMap<Attribute, Value> messages;
  for (auto [op, codec] : ports) {
    auto send = dyn_cast<SendOp>(op);
    auto receive = send ? send.getValue().getDefiningOp<ReceiveOp>() : nullptr;
    if (!send || (receive && receive.getIndex() == send.getIndex()))
      continue;
    Builder builder(send);
    send.getValueMutable().set(messages[send.getIndexAttr()] =
                                   encodeRows(builder, codec, send.getValue()));
  }
  for (auto [op, codec] : ports) {
    auto receive = dyn_cast<ReceiveOp>(op);
    Value sent = receive ? messages.lookup(receive.getIndexAttr()) : nullptr;
    if (!sent)
      continue;
    Builder builder(receive);
    TensorType type = receive.getType();
    Value message =
        ReceiveOp::create(builder, asMessage(type, sent), receive.getIndex(),
                          receive.getGradient(), /*codec=*/nullptr);
    receive.getResult().replaceUsesWithIf(message, [&](OpOperand &use) {
      auto send = dyn_cast<SendOp>(use.getOwner());
      return send && send.getIndex() == receive.getIndex();
    });
    Size length = type.getShape().back();
    receive.replaceAllUsesWith(finish(
        builder, decodeRows(builder, codec, message, length), length, type));
    receive.erase();
  }
}

/// Whether the op has a form that a codec can be wrapped around.
bool canExpand(Operation *op) {
  bool ofBucket =
      isa<AllGatherOp, ReduceScatterOp>(op) && !op->hasAttr("activation");
  Value value = isa<ReceiveOp>(op)     ? op->getResult(0)
                : op->getNumOperands() ? op->getOperand(0)
                                       : nullptr;
  if (!value || !isa<FloatType>(elementOf(value)) ||
      typeOf(value).getRank() == 0 || isa<AllReduceOp, ReplicateOp>(op))
    return false;
  if (isa<SendOp, ReceiveOp>(op))
    return true;
  return op->hasOneUse() &&
         (ofBucket ? typeOf(value).getRank() == 1 : op->hasAttr("activation"));
}

struct ExpandCodecsPass : impl::ExpandCodecsBase<ExpandCodecsPass> {
  void runOnOperation() override {
    SmallVector<std::pair<Operation *, Codec>> starts, ports;
    WalkResult walked = getOperation().walk([&](Operation *op) -> WalkResult {
      auto name = op->getAttrOfType<StringAttr>("codec");
      if (!name)
        return success();
      std::optional<Codec> codec = Codec::parse(name);
      if (!codec || !canExpand(op))
        return op->emitOpError("cannot be compressed as ")
               << name
               << "; the codecs are bf16, e4m3, e5m2, int8, int4, loco and "
                  "sign, for what dsx-split-collectives leaves";
      (isa<SendOp, ReceiveOp>(op) ? ports : starts).emplace_back(op, *codec);
      return success();
    });
    if (walked.wasInterrupted())
      return signalPassFailure();
    for (auto [start, codec] : starts)
      Expansion(start, codec).run();
    for (auto [port, codec] : ports)
      port->removeAttr("codec");
    expandMessages(ports);
  }
};

} // namespace
} // namespace dsx
