// Verifiers of functions, calls and fusions.

#include "dialect/Limits.h"
#include "dialect/Ops.h"

#include "llvm/ADT/TypeSwitch.h"

#include <map>

using namespace mlir;

namespace dsx {
namespace {

/// The types at the edges of a function, by index.
struct Ports {
  using Types = std::map<int64_t, TensorType>;
  Types inputs, outputs;

  explicit Ports(FuncOp function) {
    for (auto input : function.getOps<InputOp>())
      inputs.emplace(input.getIndex(), input.getType());
    for (auto output : function.getOps<OutputOp>())
      outputs.emplace(output.getIndex(), output.getValue().getType());
  }
};

LogicalResult expectPort(Operation *op, const Ports::Types &ports,
                         StringRef what, int64_t index, Value value) {
  auto port = ports.find(index);
  if (port == ports.end())
    return op->emitOpError()
           << "refers to " << what << " " << index << ", which does not exist";
  return expectLike(op, "a tensor", value, port->second);
}

/// Checks an op at the edge of a function against the port that it refers to.
LogicalResult verifyPort(Operation *op, const Ports &ports, bool joint) {
  return llvm::TypeSwitch<Operation *, LogicalResult>(op)
      .Case([&](InputOp input) {
        return expectPort(op, ports.inputs, "input", input.getIndex(), input);
      })
      .Case([&](AssignOp assign) {
        return expectPort(op, ports.inputs, "input", assign.getIndex(),
                          assign.getValue());
      })
      .Case([&](InputGradOp grad) {
        return joint ? expectPort(op, ports.inputs, "input", grad.getIndex(),
                                  grad.getValue())
                     : success();
      })
      .Case([&](CotangentOp cotangent) {
        // Another function computes an output that is deferred.
        std::string name =
            "output" + std::to_string(cotangent.getIndex()) + "_compute";
        bool isOwn =
            joint && !op->getParentOfType<ModuleOp>().lookupSymbol(name);
        return isOwn ? expectPort(op, ports.outputs, "output",
                                  cotangent.getIndex(), cotangent)
                     : success();
      })
      .Default(success());
}

/// Calls multiply a block's ops, so a short file can ask for any number.
LogicalResult verifyInlinedSize(FuncOp function) {
  auto calls = function.getOps<CallOp>();
  auto module = function->getParentOfType<ModuleOp>();
  if (calls.empty() || !module)
    return success();
  DenseMap<Attribute, int64_t> sizes;
  for (FuncOp block : module.getOps<FuncOp>())
    if (block->getNumRegions() == 1)
      sizes[block.getSymNameAttr()] = llvm::range_size(block.getOps());
  int64_t ops = llvm::range_size(function.getOps());
  for (CallOp call : calls)
    ops += sizes.lookup(call.getTargetAttr().getAttr());
  if (ops <= limits::ops)
    return success();
  return function.emitOpError()
         << "has " << ops << " ops with its blocks inlined, and the limit is "
         << limits::ops << "; compile the model in parts";
}

} // namespace

Value skipViews(Value value) {
  while (value.getDefiningOp()->hasTrait<trait::View>())
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

bool bringsGradient(Operation &op) {
  auto receive = dyn_cast<ReceiveOp>(op);
  return receive ? receive.getGradient() : isa<CotangentOp>(op);
}

bool isReproducible(Operation *op) {
  auto module = dyn_cast<ModuleOp>(op);
  module = module ? module : op->getParentOfType<ModuleOp>();
  return module && module->hasAttr(reproducibleAttrName);
}

bool isPinnedSum(Operation *op) {
  auto reduce = dyn_cast<ReduceOp>(op);
  return reduce && reduce.getKind() == "sum" &&
         isa<FloatType>(elementOf(reduce)) && isReproducible(op);
}

bool callsLibrary(Operation *op) {
  return isa<MatmulOp, ScaledMatmulOp, GroupedMatmulOp, GroupedMatmulGradOp,
             AttentionOp, AttentionGradOp, ScanOp, ScanGradOp, AtenOp, EagerOp,
             EagerGradOp>(op);
}

Block::iterator findBackward(FuncOp function) {
  return llvm::find_if(*function.getBody(), bringsGradient);
}

StringRef FuncOp::getKind() {
  return isPrivate() ? "" : getSymName().rtrim("0123456789");
}

std::optional<int64_t> FuncOp::getNumber() {
  int64_t number = 0;
  if (isPrivate() ||
      getSymName().drop_front(getKind().size()).getAsInteger(10, number))
    return std::nullopt;
  return number;
}

std::string FuncOp::nameSibling(StringRef kind) {
  return (kind + getSymName().drop_front(getKind().size())).str();
}

std::optional<int64_t> FuncOp::getPipelineRank() {
  std::optional<int64_t> number = getNumber();
  PipelineOp pipeline = number ? findPipeline(*this) : nullptr;
  if (!number || !pipeline)
    return std::nullopt;
  return getKind() == "reduce" ? *number : pipeline.getRanks()[*number];
}

LogicalResult FuncOp::verifyRegions() {
  std::optional<int64_t> number = getNumber();
  PipelineOp pipeline = number ? findPipeline(*this) : nullptr;
  if (number && pipeline &&
      (!pipeline->isBeforeInBlock(*this) ||
       *number >= (getKind() == "reduce" ? pipeline.getNumRanks()
                                         : pipeline.getNumStages())))
    return emitOpError("must follow a dsx.pipeline that has its number");
  Ports ports(*this);
  bool joint = getKind() != "backward" && getKind() != "weight_grad";
  bool inBackward = !joint;
  DenseSet<std::pair<OperationName, Attribute>> written;
  for (Operation &op : *getBody()) {
    if (op.getDialect() != getOperation()->getDialect())
      return op.emitOpError("cannot stand in a dsx.func");
    if (!pipeline && isa<SendOp, ReceiveOp>(op))
      return op.emitOpError("belongs in a stage of a dsx.pipeline");
    // A stage may take the cotangent of another's output.
    if (failed(verifyPort(&op, ports, joint && !pipeline)))
      return failure();
    inBackward |= bringsGradient(op);
    bool mayKeep = pipeline && getKind() == "backward";
    if (inBackward &&
        (isa<OutputOp, AssignOp, CallOp>(op) || (isa<SaveOp>(op) && !mayKeep)))
      return op.emitOpError("belongs in the forward, before any dsx.cotangent");
    if ((!inBackward && isa<InputGradOp, ReachedOp>(op)) ||
        (!(inBackward && joint) && isa<GradientOp, CallGradOp>(op)))
      return op.emitOpError("belongs in the backward, after a dsx.cotangent");
    if (!isa<OutputOp, AssignOp, InputGradOp, SaveOp, SendOp, GradientOp>(op) ||
        (isa<GradientOp>(op) && isReproducible(*this)))
      continue;
    Attribute port = op.getAttr(isa<GradientOp>(op) ? "target" : "index");
    if (!written.insert({op.getName(), port}).second)
      return op.emitOpError("appears twice for ") << port;
  }
  return verifyInlinedSize(*this);
}

LogicalResult ReachedOp::verify() {
  return expectLike(*this, "a result", getResult(), getValue().getType());
}

void InputOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  setName(getResult(), getName().value_or("input"));
}

void CotangentOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  setName(getResult(), "cotangent");
}

void SavedOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  setName(getResult(), "saved" + std::to_string(getIndex()));
}

LogicalResult CallOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto block = symbols.lookupSymbolIn<FuncOp>(
      getOperation()->getParentOfType<ModuleOp>(), getTargetAttr());
  auto caller = dyn_cast<FuncOp>(getOperation()->getParentOp());
  if (!block || !block.isPrivate() || !caller || caller.isPrivate())
    return emitOpError("must stand in an entry and name a private dsx.func");
  Ports ports(block);
  if (!ports.inputs.empty() && ports.inputs.rbegin()->first >= getNumOperands())
    return emitOpError("has no operand for input ")
           << ports.inputs.rbegin()->first;
  for (auto [index, type] : ports.inputs)
    if (failed(expectLike(*this, "an operand", getInputs()[index], type)))
      return failure();
  for (auto [index, output] : llvm::enumerate(getOutputs()))
    if (failed(expectPort(*this, ports.outputs, "output",
                          static_cast<int64_t>(index), output)))
      return failure();
  return success();
}

LogicalResult CallGradOp::verify() {
  auto call = getCall().getDefiningOp<CallOp>();
  // One that comes later has not been verified yet.
  if (!call || !getCall().hasOneUse() ||
      call->getBlock() != getOperation()->getBlock() ||
      !call->isBeforeInBlock(*this))
    return emitOpError("must be the one user of a dsx.call before it");
  auto verifyAgainst = [&](ValueRange values, ArrayRef<int64_t> indices,
                           ValueRange forward) -> LogicalResult {
    if (values.size() != indices.size())
      return emitOpError("needs an index for each cotangent and each result");
    for (auto [value, index] : llvm::zip(values, indices)) {
      if (index < 0 || index >= std::ssize(forward))
        return emitOpError("has index ") << index << ", which its call lacks";
      if (failed(
              expectLike(*this, "a gradient", value, typeOf(forward[index]))))
        return failure();
    }
    return success();
  };
  return failure(
      failed(verifyAgainst(getCotangents(), getOutputs(), call.getOutputs())) ||
      failed(verifyAgainst(getGradients(), getInputs(), call.getInputs())));
}

bool isFusible(Operation *op) {
  return op->hasTrait<trait::Elementwise>() ||
         op->hasTrait<trait::Generator>() ||
         isa<ReduceOp, PartialSumsOp, TakeOp>(op);
}

bool isTable(OpOperand &use) {
  return isa<TakeOp>(use.getOwner()) && use.getOperandNumber() == 0;
}

Domain Domain::of(Operation *op) {
  if (auto sums = dyn_cast<PartialSumsOp>(op))
    return {Shape(shapeOf(sums.getInput())),
            {sums.getInput().getType().getRank() - 1}};
  auto reduce = dyn_cast<ReduceOp>(op);
  if (!reduce)
    return {Shape(shapeOf(op->getResult(0))), {}};
  Domain domain{Shape(shapeOf(reduce.getInput())), {}};
  for (int64_t dim : reduce.getDims())
    if (domain.shape[dim] != 1)
      domain.reduced.push_back(dim);
  return domain;
}

std::optional<Domain> Domain::join(const Domain &other) const {
  std::optional<Shape> joined = broadcastShapes(shape, other.shape);
  if (!joined)
    return std::nullopt;
  Domain result{*joined, {}};
  for (const Domain *part : {this, &other}) {
    if (part->reduced.empty())
      continue;
    // A larger domain would repeat the reduction.
    if (padShape(part->shape, joined->size()) != *joined)
      return std::nullopt;
    SmallVector<int64_t> dims = part->reduced;
    for (int64_t &dim : dims)
      dim += std::ssize(*joined) - std::ssize(part->shape);
    if (!result.reduced.empty() && result.reduced != dims)
      return std::nullopt;
    result.reduced = dims;
  }
  return result;
}

bool Domain::canStore(ArrayRef<Size> tensor) const {
  Shape padded = padShape(tensor, shape.size());
  Shape kept = shape;
  for (int64_t dim : reduced)
    kept[dim] = 1;
  return padded == shape || padded == kept;
}

Domain getDomain(FusionOp fusion) {
  Domain domain;
  for (Operation &op : fusion.getBody()->without_terminator())
    domain = domain.join(Domain::of(&op)).value_or(domain);
  return domain;
}

LogicalResult FusionOp::verifyRegions() {
  Block *body = getBody();
  if (body->empty() || !isa<YieldOp>(body->back()) ||
      body->back().getOperandTypes() != getResultTypes() ||
      body->getArgumentTypes() != getOperandTypes() || !getNumResults())
    return emitOpError("must take its operands and end in a dsx.yield of its "
                       "results");
  for (Operation &op : body->without_terminator())
    if (!isFusible(&op) || isa<ComplexType>(elementOf(op.getResult(0))))
      return op.emitOpError("cannot be fused");
  Domain domain = getDomain(*this);
  for (Operation &op : body->without_terminator())
    if (!domain.join(Domain::of(&op)))
      return op.emitOpError("does not fit the domain of its fusion");
  for (TakeOp take : getOps<TakeOp>())
    if (!isa<BlockArgument>(take.getTable()) ||
        !llvm::all_of(take.getTable().getUses(), isTable))
      return take.emitOpError("needs an operand of its fusion to itself");
  for (Value input : body->getArguments())
    if (llvm::none_of(input.getUses(), isTable) &&
        !broadcastsTo(shapeOf(input), domain.shape))
      return emitOpError("has no use for ") << describe(input.getType());
  int64_t columns = 0;
  for (PartialSumsOp sums : getOps<PartialSumsOp>()) {
    columns += sums.getColumns();
    if (!sums->hasOneUse() || !isa<YieldOp>(*sums->user_begin()) ||
        sums.getType().getShape() !=
            (*getOps<PartialSumsOp>().begin()).getType().getShape() ||
        columns > PartialSumsOp::mostColumns)
      return sums.emitOpError("does not fit its fusion");
  }
  for (Value result : body->back().getOperands())
    if (isa<BlockArgument>(result) || !(domain.canStore(shapeOf(result)) ||
                                        result.getDefiningOp<PartialSumsOp>()))
      return emitOpError("cannot yield ") << describe(result.getType());
  return success();
}

} // namespace dsx
