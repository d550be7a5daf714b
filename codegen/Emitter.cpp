// Copies, and the two ends of a collective.

#include "codegen/Emitter.h"

using namespace mlir;

namespace dsx {

SmallVector<Strided> Emitter::viewsOf(ValueRange values) const {
  return llvm::map_to_vector(values, [&](Value v) { return viewOf(v); });
}

static SmallVector<int64_t> swapLastTwo(size_t rank) {
  auto order = llvm::to_vector(llvm::seq(static_cast<int64_t>(rank)));
  if (rank >= 2)
    std::swap(order[rank - 2], order[rank - 1]);
  return order;
}

/// Buckets align their members to 16 elements.
static bool isPlain(const Strided &view) {
  Size alignment = 16 * view.getType().getElementBytes();
  return !isa<FloatType, ComplexType>(view.element) ||
         (view.isDense() &&
          Size::apply(Size::Kind::Mod, view.offset, alignment) == 0);
}

Strided Emitter::pin(OpOperand &operand) {
  Strided view = viewOf(operand.get());
  auto listed =
      operand.getOwner()->getAttrOfType<DenseI64ArrayAttr>(transposedAttrName);
  // The matmuls of an update have their transposes beside them in any layout.
  bool isTransposed =
      listed
          ? llvm::is_contained(listed.asArrayRef(), operand.getOperandNumber())
          : operand.get().getDefiningOp<TransposeOp>() != nullptr;
  if (!isTransposed)
    return isPlain(view) ? view : copyOf(view);
  SmallVector<int64_t> order = swapLastTwo(view.sizes.size());
  Strided rows = view.transpose(order);
  return isPlain(rows) ? view : copyOf(rows).transpose(order);
}

proto::Instruction &Emitter::compute(Operation *op) {
  for (Value result : op->getResults())
    place(result);
  SmallVector<Strided> inputs = viewsOf(op->getOperands()),
                       outputs = viewsOf(op->getResults());
  // A GPU's attention kernels do the same arithmetic for any strides.
  if (callsLibrary(op) && isReproducible(op) &&
      (parts.onHost || !isa<AttentionOp, AttentionGradOp>(op))) {
    for (OpOperand &operand : op->getOpOperands())
      inputs[operand.getOperandNumber()] = pin(operand);
    for (Strided &output : outputs)
      if (!isPlain(output))
        output = placement.allocate(output.getType());
  }
  proto::Instruction &instruction = out.add(inputs, outputs);
  for (auto [output, result] : llvm::zip(outputs, op->getResults()))
    copy(output, viewOf(result));
  auto counted = dyn_cast<HasArithmetic>(op);
  Arithmetic from = counted ? counted.getArithmetic() : Arithmetic();
  if (from.scale == 0)
    return instruction;
  proto::Arithmetic &to = *instruction.mutable_arithmetic();
  to.set_scale(from.scale);
  for (Size factor : from.factors)
    to.add_factors(parts.sizes.add(factor));
  for (Size side : from.sides)
    to.add_sides(parts.sizes.add(side));
  auto named = dyn_cast<NameLoc>(op->getLoc());
  to.set_recomputed(named && named.getName() == recomputedName);
  return instruction;
}

static void makeCopy(proto::Instruction &instruction,
                     std::optional<int32_t> addWhen) {
  proto::Copy &action = *instruction.mutable_copy();
  if (addWhen)
    action.set_add_when(*addWhen);
}

void Emitter::copy(const Strided &from, const Strided &to,
                   std::optional<int32_t> addWhen) {
  if (from != to)
    makeCopy(out.add(from, to), addWhen);
}

void Emitter::clear(const Strided &view, std::optional<int32_t> addWhen) {
  makeCopy(out.add({}, view), addWhen);
}

Strided Emitter::copyOf(const Strided &view) {
  Strided fresh = placement.allocate(view.getType());
  copy(view, fresh);
  return fresh;
}

Strided Emitter::dense(Value value) {
  Strided view = viewOf(value);
  return view.isDense() ? view : copyOf(view);
}

/// The bucket that a collective carries, or else the type of its tensor.
static std::string findLabel(Operation *collective) {
  if (auto label = collective->getAttrOfType<StringAttr>("label"))
    return label.str();
  Operation *op = collective;
  while (op->getNumOperands() == 1 &&
         (isa<WaitOp, FusionOp>(op) || op->hasTrait<trait::Collective>()))
    op = op->getOperand(0).getDefiningOp();
  if (auto target = op->getAttrOfType<FlatSymbolRefAttr>("target"))
    return target.getValue().str();
  return describe(payloadOf(collective->getResult(0)));
}

proto::Collective &Emitter::start(Operation *op, proto::Collective::Kind kind,
                                  ArrayRef<Strided> inputs,
                                  ArrayRef<Strided> outputs) {
  started[op->getResult(0)] = function.instructions_size();
  proto::Collective &action = *out.add(inputs, outputs).mutable_collective();
  auto axis = op->getAttrOfType<StringAttr>("axis");
  action.set_kind(kind);
  action.set_axis(findAxis(parts.interface, axis).value_or(0));
  if (auto among = op->getAttrOfType<DenseI64ArrayAttr>("among"))
    action.set_axis(parts.groups.at(llvm::to_vector(among.asArrayRef())));
  action.set_label(findLabel(op));
  // Ranks update pieces of different sizes.
  if (function.name() == "update")
    action.set_check(proto::Collective::LABEL);
  if (!op->hasAttr("activation"))
    return action;
  action.set_check(sharesBatch(axis) ? proto::Collective::NOTHING
                                     : proto::Collective::LABEL);
  if (!sharesBatch(axis))
    action.set_label(inputs.size() > 1 ? "tokens" : "counts of tokens");
  return action;
}

void Emitter::wait(WaitOp op) {
  int32_t index = started.at(op.getToken());
  proto::Instruction &wait = out.add({}, {});
  wait.mutable_wait()->set_instruction(index);
  if (function.instructions(index).has_when())
    wait.set_when(function.instructions(index).when());
}

} // namespace dsx
