// Pushes destinations backwards through a function.

#include "codegen/Placement.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace dsx {
namespace {

/// Whether the op writes its results to memory that can be chosen for it.
bool writesResults(Operation *op) {
  return !op->hasTrait<trait::View>() &&
         !isa<InputOp, CotangentOp, LossScaleOp, SavedOp, ReadOp, LiteralOp,
              ReceiveOp, AccumulatedOp, DeferredOp, StaleOp, StoreOp, CarriedOp,
              BinWidthOp>(op);
}

bool needsDense(Operation *op) {
  return op->hasTrait<trait::Collective>() || isa<WaitOp, DeferOp, PackOp>(op);
}

/// Whether the op keeps each element, and their order.
bool keepsElements(Operation *op) {
  return isa<ReshapeOp, ReinterpretOp>(op) &&
         elementOf(op->getResult(0)) == elementOf(op->getOperand(0));
}

/// Whether a kernel may read `old` in a later sweep than the one that stores
/// `result`. A sweep follows each reduction, and computes its operands again.
bool isReadAfter(Value old, OpResult result) {
  auto fusion = cast<FusionOp>(result.getOwner());
  Block &body = *fusion.getBody();
  DenseSet<Value> reading;
  for (auto [operand, argument] :
       llvm::zip(fusion.getInputs(), body.getArguments())) {
    Value source = operand;
    while (keepsElements(source.getDefiningOp()))
      source = source.getDefiningOp()->getOperand(0);
    if (source == old)
      reading.insert(argument);
  }
  DenseMap<Value, int64_t> sweeps;
  int64_t lastRead = 0;
  for (Operation &op : body.without_terminator()) {
    int64_t sweep = 0;
    bool reads = false, reduces = isa<ReduceOp>(op);
    for (Value operand : op.getOperands()) {
      sweep = std::max(sweep, sweeps.lookup(operand));
      reads |= reading.contains(operand);
    }
    sweeps[op.getResult(0)] = sweep + (reduces ? 1 : 0);
    lastRead = reads ? std::max(lastRead, sweep) : lastRead;
    if (reads && !reduces)
      reading.insert(op.getResult(0));
  }
  int64_t stored =
      sweeps.lookup(body.back().getOperand(result.getResultNumber()));
  // One thread of a GPU writes a row's number, and only a reduction makes it
  // wait for the others' reads.
  bool isPerRow = product(shapeOf(result)) != product(getDomain(fusion).shape);
  return lastRead > stored || (isPerRow && stored == 0);
}

/// Whether nothing reads `old` after the kernel of `fresh`, and that reads each
/// element where it writes one.
bool isReadBefore(Value old, Value fresh) {
  Operation *fusion = fresh.getDefiningOp();
  return llvm::all_of(old.getUsers(), [&](Operation *user) {
    if (keepsElements(user))
      return isReadBefore(user->getResult(0), fresh);
    if (user == fusion)
      return padShape(shapeOf(old),
                      std::max(shapeOf(old).size(), shapeOf(fresh).size())) ==
             Shape(shapeOf(fresh));
    // Views, collectives and assigns read it later than where they stand.
    return user->isBeforeInBlock(fusion) && !user->hasTrait<trait::View>() &&
           !user->hasTrait<trait::Collective>() && !isa<AssignOp>(user);
  });
}

/// Whether the kernel that computes a new value may write it over the old one,
/// which `reads` give.
bool canOverwrite(Value fresh, ArrayRef<Value> reads) {
  while (keepsElements(fresh.getDefiningOp()))
    fresh = fresh.getDefiningOp()->getOperand(0);
  return fresh.getDefiningOp<FusionOp>() && llvm::all_of(reads, [&](Value old) {
           return isReadBefore(old, fresh) &&
                  !isReadAfter(old, cast<OpResult>(fresh));
         });
}

/// The op that starts the sum that `value` is, if the whole sum can be built up
/// in one place and that op can add to what is there.
Operation *findFirstWriter(Value value) {
  Operation *op = value.getDefiningOp();
  if (!value.hasOneUse())
    return nullptr;
  if (auto reshape = dyn_cast<ReshapeOp>(op))
    return findFirstWriter(reshape.getInput());
  if (!isa<MatmulOp, EmbeddingGradOp>(op))
    return nullptr;
  if (op->getNumOperands() == 2)
    return op;
  Value addend = op->getOperand(2);
  return shapeOf(addend) == shapeOf(value) ? findFirstWriter(addend) : nullptr;
}

} // namespace

Strided viewAsRows(const Strided &whole, SplitAttr split) {
  ArrayRef<Size> shape = whole.sizes;
  Segment segment = split.getSegments().front();
  return whole.member(
      0,
      whole.getType().withShape(
          {product(shape.take_front(split.getDim())) * split.getRepeats(),
           segment.count,
           segment.granule * product(shape.drop_front(split.getDim() + 1))}));
}

Strided viewOwnRows(const Strided &whole, SplitAttr split) {
  Size count = split.getSegments().front().count, place = split.getOwnPlace();
  return viewAsRows(whole, split)
      .slice(1, Size::pieceStart(count, split.getRanks(), place),
             Size::piece(count, split.getRanks(), place));
}

TensorType payloadOf(Value value) {
  auto token = dyn_cast<TokenType>(value.getType());
  return token ? token.getPayload() : typeOf(value);
}

Placement::Placement(FuncOp function, SymbolTable &symbols,
                     const BucketNumbers &bucketNumbers, bool onHost)
    : symbols(symbols), bucketNumbers(bucketNumbers), onHost(onHost) {
  for (FuncOp each : function->getBlock()->getOps<FuncOp>())
    for (MeasureOp measure : each.getOps<MeasureOp>())
      if (measure.getBounded())
        bounded.push_back(measure.getIndex());
  for (InputOp input : function.getOps<InputOp>())
    inputs[input.getIndex()].push_back(input);
  for (CarriedOp old : function.getOps<CarriedOp>())
    carried[old.getIndex()].push_back(old);
  for (Operation &op : llvm::reverse(*function.getBody())) {
    if (!onHost && isa<AttentionOp, AttentionGradOp>(op))
      visitAttention(&op);
    if (writesResults(&op))
      for (Value result : op.getResults())
        if (!destinations.contains(result))
          destinations[result] = allocate(payloadOf(result));
    visit(&op);
  }
}

Strided Placement::allocate(TensorType type) {
  Shape room;
  for (Size size : type.getShape())
    room.push_back(size.findMost(bounded).value_or(size));
  return Strided::dense(add({type.withShape(room)}).buffer, type);
}

Strided Placement::add(Storage storage) {
  storages.push_back(storage);
  return Strided::dense(storages.size() - 1, storage.type);
}

Strided Placement::bind(proto::Binding::Role role, int64_t index,
                        TensorType type) {
  auto [entry, first] = bound.try_emplace({role, index}, storages.size());
  if (first)
    add({type, role, index});
  return Strided::dense(entry->second, type);
}

Strided Placement::bindAccumulated(Operation *op) {
  auto member = op->getAttrOfType<FlatSymbolRefAttr>("target");
  auto bucket = symbols.lookup<BucketOp>(
      op->getAttrOfType<FlatSymbolRefAttr>("bucket").getAttr());
  auto role = bucket.needsReduction() ? proto::Binding::DEFERRED
                                      : proto::Binding::GRADIENTS;
  return bind(role, bucketNumbers.at(bucket.getSymName()),
              bucket.getWholeType())
      .member(bucket.findOffset(member).value_or(0),
              symbols.lookup<ParameterOp>(member.getAttr()).getOwnType());
}

SmallVector<Strided> Placement::getSlots(Operation *op) const {
  Strided whole = getDestination(op->getResult(0));
  SmallVector<Strided> slots;
  if (auto pack = dyn_cast<PackOp>(op)) {
    auto bucket = symbols.lookup<BucketOp>(pack.getTarget());
    for (auto [input, member] : llvm::zip(pack.getInputs(), pack.getMembers()))
      slots.push_back(whole.member(
          bucket.findOffset(cast<FlatSymbolRefAttr>(member)).value_or(0),
          typeOf(input)));
    return slots;
  }
  size_t dim = cast<ConcatOp>(op).getDim();
  Size start = 0;
  for (Value input : op->getOperands()) {
    slots.push_back(whole.slice(dim, start, shapeOf(input)[dim]));
    start = start + shapeOf(input)[dim];
  }
  return slots;
}

std::optional<int32_t> Placement::findAccumulatedBucket(Operation *op) const {
  auto found = firstWriters.find(op);
  return found == firstWriters.end() ? std::nullopt
                                     : std::optional(found->second);
}

AccumulateOp Placement::findAccumulation(ReduceScatterOp op) const {
  if (!op || op->hasAttr("activation"))
    return nullptr;
  Operation *wait = *op->user_begin();
  auto accumulate =
      wait->hasOneUse() ? dyn_cast<AccumulateOp>(*wait->user_begin()) : nullptr;
  if (!accumulate || onHost)
    return accumulate;
  // NCCL gives a sum or a mean.
  double scale = accumulate.getScale().convertToDouble();
  bool suits =
      isa<FloatType>(elementOf(op.getInput())) &&
      (scale == 1 || scale == 1.0 / static_cast<double>(countRanks(op))) &&
      !symbols.lookup<BucketOp>(accumulate.getTarget()).getGradientsOffloaded();
  return suits ? accumulate : nullptr;
}

bool Placement::movesRows(SplitAttr split, TensorType type) const {
  // Gloo and NCCL make a call for each row, so only one dimension may count
  // them.
  int64_t outer = split.getDim() + (split.getRepeats() == 1 ? 0 : 1);
  return split.getSegments().size() == 1 &&
         !split.getSegments().front().reversed && outer <= 1 &&
         (outer == 0 || split.getDim() + 1 < type.getRank());
}

void Placement::offer(Value value, const Strided &view) {
  if (storages[view.buffer].reused && !value.hasOneUse())
    return;
  Operation *op = value.getDefiningOp();
  if (auto reshape = dyn_cast<ReshapeOp>(op)) {
    if (std::optional<Strided> input =
            view.reshape(shapeOf(reshape.getInput())))
      offer(reshape.getInput(), *input);
  } else if (auto cast = dyn_cast<ReinterpretOp>(op)) {
    if (std::optional<Strided> input =
            view.reinterpret(cast.getInput().getType()))
      offer(cast.getInput(), *input);
  } else if (auto transpose = dyn_cast<TransposeOp>(op)) {
    // Kernels write whole vectors only along the last dimension.
    ArrayRef<int64_t> order = transpose.getPermutation();
    if (!order.empty() && order.back() + 1 == std::ssize(order))
      offer(transpose.getInput(),
            view.transpose(invertPermutationVector(order)));
  } else if (writesResults(op) && (view.isDense() || !needsDense(op))) {
    destinations.try_emplace(value, view);
  }
}

void Placement::lend(Value value, const Strided &view) {
  storages[view.buffer].reused = true;
  offer(value, view);
}

void Placement::visitAccumulate(AccumulateOp op) {
  Value value = op.getValue();
  auto pack = value.getDefiningOp<PackOp>();
  auto wait = value.getDefiningOp<WaitOp>();
  if (pack && pack->hasOneUse() && op.getScale().convertToDouble() == 1 &&
      llvm::any_of(pack.getInputs(), findFirstWriter))
    inPlace.insert(pack);
  else if (!wait ||
           !findAccumulation(wait.getToken().getDefiningOp<ReduceScatterOp>()))
    return;
  destinations[value] = bind(proto::Binding::GRADIENTS,
                             bucketNumbers.at(op.getTarget()), typeOf(value));
}

void Placement::visitPack(PackOp pack) {
  for (auto [input, slot] : llvm::zip(pack.getInputs(), getSlots(pack))) {
    if (!accumulatesInPlace(pack)) {
      offer(input, slot);
    } else if (Operation *first = findFirstWriter(input)) {
      firstWriters[first] = bucketNumbers.at(pack.getTarget());
      offer(input, slot);
    }
  }
}

void Placement::visitWait(WaitOp wait) {
  Strided whole = getDestination(wait);
  destinations[wait.getToken()] = whole;
  auto gather = wait.getToken().getDefiningOp<AllGatherOp>();
  SplitAttr split = gather ? gather.getFromAttr() : nullptr;
  if (!split || !movesRows(split, wait.getType()))
    return;
  if (std::optional<Strided> own =
          viewOwnRows(whole, split).reshape(shapeOf(gather.getInput())))
    lend(gather.getInput(), *own);
}

/// A GPU's kernels lay their results out as their operands, and the matmuls
/// around them want each position's heads side by side. So all lie that way,
/// unless an op that cannot take any strides has a say.
void Placement::visitAttention(Operation *op) {
  auto takesAnyStrides = [](Operation *user) {
    if (isa<SliceOp>(user))
      return llvm::all_of(user->getUsers(), llvm::IsaPred<FusionOp>);
    return isa<AttentionOp, AttentionGradOp, FusionOp, SaveOp>(user);
  };
  SmallVector<Value> heads(op->getResults().take_front(3));
  if (isa<AttentionOp>(op))
    heads.assign(op->operand_begin(), op->operand_begin() + 3);
  for (Value tensor : heads) {
    if (destinations.contains(tensor) ||
        !isa<AttentionGradOp, FusionOp, ConcatOp>(tensor.getDefiningOp()) ||
        !llvm::all_of(tensor.getUsers(), takesAnyStrides))
      continue;
    Shape shape(shapeOf(tensor));
    std::swap(shape[1], shape[2]);
    destinations[tensor] =
        allocate(typeOf(tensor).withShape(shape)).transpose({0, 2, 1, 3});
  }
}

void Placement::visit(Operation *op) {
  auto own = [&] { return getDestination(op->getResult(0)); };
  llvm::TypeSwitch<Operation *>(op)
      .Case<OutputOp, InputGradOp>([&](auto result) {
        auto role = isa<OutputOp>(op) ? proto::Binding::OUTPUT
                                      : proto::Binding::INPUT_GRAD;
        Value value = result.getValue();
        offer(value, bind(role, result.getIndex(), typeOf(value)));
      })
      .Case([&](SendOp send) {
        Value value = send.getValue();
        offer(value, bind(proto::Binding::MESSAGE, send.getIndexAttr().getInt(),
                          typeOf(value)));
      })
      .Case([&](AccumulateLocalOp collect) {
        // A kernel with reductions may read an element after it has written it.
        auto fusion = collect.getValue().getDefiningOp<FusionOp>();
        if (!fusion || getDomain(fusion).reduced.empty())
          lend(collect.getValue(), bindAccumulated(collect));
      })
      .Case([&](AssignOp assign) {
        Value value = assign.getValue();
        if (canOverwrite(value, inputs.lookup(assign.getIndex())))
          lend(value, bind(proto::Binding::INPUT,
                           assign.getIndexAttr().getInt(), typeOf(value)));
      })
      .Case([&](CarryOp carry) {
        Value value = carry.getValue();
        if (canOverwrite(value, carried.lookup(carry.getIndex())))
          lend(value, bind(proto::Binding::CARRIED,
                           carry.getIndexAttr().getInt(), typeOf(value)));
      })
      .Case([&](StoreOp store) {
        offer(store.getValue(),
              bind(proto::Binding::WEIGHT_COPY,
                   bucketNumbers.at(store.getTarget()), store.getType()));
      })
      .Case([&](AccumulateOp accumulate) { visitAccumulate(accumulate); })
      .Case([&](PackOp pack) { visitPack(pack); })
      .Case([&](ConcatOp) {
        for (auto [input, slot] : llvm::zip(op->getOperands(), getSlots(op)))
          offer(input, slot);
      })
      .Case([&](ReshapeOp reshape) {
        // Computed in the transposed order, the tensor reshapes without a copy.
        if (reshape.getInput().getDefiningOp<TransposeOp>())
          offer(reshape.getInput(), allocate(reshape.getInput().getType()));
      })
      .Case([&](WaitOp wait) { visitWait(wait); })
      .Case<DeferOp, AllReduceOp, ReplicateOp>(
          [&](auto inPlace) { lend(inPlace.getInput(), own()); })
      .Case<MatmulOp, EmbeddingGradOp>([&](Operation *) {
        if (op->getNumOperands() > 2 &&
            shapeOf(op->getOperand(2)) == shapeOf(op->getResult(0)))
          lend(op->getOperand(2), own());
      });
}

} // namespace dsx
