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
              ReceiveOp, CollectedOp, DeferredOp>(op);
}

bool needsDense(Operation *op) {
  return op->hasTrait<trait::Collective>() || isa<WaitOp, DeferOp, PackOp>(op);
}

/// Whether the kernel that computes an input's new value may write it over the
/// old one: it is the last to read that, and reads each element before writing.
bool canOverwrite(AssignOp assign, ArrayRef<InputOp> inputs) {
  auto fusion = assign.getValue().getDefiningOp<FusionOp>();
  if (!fusion || !getDomain(fusion).reduced.empty())
    return false;
  // Views, collectives and assigns read the input later than where they stand.
  for (InputOp input : inputs)
    for (Operation *user : input->getUsers())
      if (user != fusion &&
          (!user->isBeforeInBlock(fusion) || user->hasTrait<trait::View>() ||
           user->hasTrait<trait::Collective>() || isa<AssignOp>(user)))
        return false;
  return true;
}

} // namespace

TensorType payloadOf(Value value) {
  auto token = dyn_cast<TokenType>(value.getType());
  return token ? token.getPayload() : typeOf(value);
}

Placement::Placement(FuncOp function, SymbolTable &symbols,
                     const BucketNumbers &bucketNumbers)
    : symbols(symbols), bucketNumbers(bucketNumbers) {
  for (InputOp input : function.getOps<InputOp>())
    inputs[input.getIndex()].push_back(input);
  for (Operation &op : llvm::reverse(*function.getBody())) {
    if (writesResults(&op))
      for (Value result : op.getResults())
        if (!destinations.contains(result))
          destinations[result] = allocate(payloadOf(result));
    visit(&op);
  }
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

Strided Placement::bindCollected(Operation *op) {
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

void Placement::offer(Value value, const Strided &view) {
  if (storages[view.buffer].reused && !value.hasOneUse())
    return;
  Operation *op = value.getDefiningOp();
  if (auto reshape = dyn_cast<ReshapeOp>(op)) {
    if (std::optional<Strided> input =
            view.reshape(shapeOf(reshape.getInput())))
      offer(reshape.getInput(), *input);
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
      .Case([&](CollectOp collect) {
        // A kernel with reductions may read an element after it has written it.
        auto fusion = collect.getValue().getDefiningOp<FusionOp>();
        if (!fusion || getDomain(fusion).reduced.empty())
          lend(collect.getValue(), bindCollected(collect));
      })
      .Case([&](AssignOp assign) {
        Value value = assign.getValue();
        if (canOverwrite(assign, inputs.lookup(assign.getIndex())))
          lend(value, bind(proto::Binding::INPUT,
                           assign.getIndexAttr().getInt(), typeOf(value)));
      })
      .Case<ConcatOp, PackOp>([&](Operation *) {
        for (auto [input, slot] : llvm::zip(op->getOperands(), getSlots(op)))
          offer(input, slot);
      })
      .Case([&](ReshapeOp reshape) {
        // Computed in the transposed order, the tensor reshapes without a copy.
        if (reshape.getInput().getDefiningOp<TransposeOp>())
          offer(reshape.getInput(), allocate(reshape.getInput().getType()));
      })
      .Case([&](WaitOp wait) { destinations[wait.getToken()] = own(); })
      .Case<DeferOp, AllReduceOp, ReplicateOp>(
          [&](auto inPlace) { lend(inPlace.getInput(), own()); })
      .Case<MatmulOp, EmbeddingGradOp>([&](Operation *) {
        if (op->getNumOperands() > 2 &&
            shapeOf(op->getOperand(2)) == shapeOf(op->getResult(0)))
          lend(op->getOperand(2), own());
      });
}

} // namespace dsx
