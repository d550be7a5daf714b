// Follows each op with a dsx.inspect, from which the caller can trace a NaN
// back through the ops, the saved values, the messages and the collectives.

#include "dialect/Builder.h"
#include "passes/Passes.h"
#include "passes/analysis/Liveness.h"
#include "passes/anomalies/IsolatedOp.h"

#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_INSPECTVALUES
#include "passes/Passes.h.inc"

namespace {

bool holdsFloats(Value value) {
  auto type = dyn_cast<TensorType>(value.getType());
  return type && isa<FloatType, ComplexType>(type.getElementType());
}

/// The first size of the first argument.
std::optional<Size> findRows(ModuleOp module) {
  InputOp first;
  module.walk([&](InputOp input) {
    if (!input.getShared() && input.getType().getRank() > 0 &&
        (!first || input.getIndex() < first.getIndex()))
      first = input;
  });
  return first ? std::optional(shapeOf(first)[0]) : std::nullopt;
}

class Inspector {
public:
  explicit Inspector(ModuleOp module)
      : builder(module), rows(findRows(module)) {
    module.walk([&](RouteOp) { sortsTokens = true; });
  }

  void run(FuncOp given) {
    function = given;
    collectives.clear();
    sizes.clear();
    for (Operation *op :
         llvm::to_vector(llvm::make_pointer_range(*function.getBody()))) {
      builder.setLoc(op->getLoc());
      builder.setInsertionPointAfter(op);
      visit(op);
    }
    for (PackOp pack : llvm::to_vector(function.getOps<PackOp>()))
      eraseWithUsers(pack);
  }

private:
  void visit(Operation *op) {
    int64_t stage = function.getNumber().value_or(0);
    llvm::TypeSwitch<Operation *>(op)
        .Case([&](InputOp input) {
          enter(input, "input", input.getName().value_or(""));
        })
        .Case([&](UnpackOp weight) {
          enter(weight, "weight", weight.getTarget());
        })
        .Case([&](CotangentOp given) {
          enter(given, "cotangent", Twine(given.getIndex()));
        })
        .Case([&](OutputOp output) {
          leave(output.getValue(), "output", Twine(output.getIndex()));
        })
        .Case([&](InputGradOp gradient) {
          leave(gradient.getValue(), "gradient", "");
        })
        .Case([&](PackOp pack) {
          for (auto [input, member] : llvm::zip(
                   pack.getInputs(),
                   pack.getMembers().getAsValueRange<FlatSymbolRefAttr>()))
            leave(input, "gradient", member);
        })
        .Case([&](SaveOp save) {
          saved[{stage, save.getIndex()}] = findIndex(save.getValue());
        })
        .Case([&](SavedOp value) {
          indices[value] = saved.lookup_or({stage, value.getIndex()}, -1);
        })
        .Case([&](SendOp send) {
          leave(send.getValue(), "send", nameMessage(send.getIndex(), stage),
                pipelineAxis);
        })
        .Case([&](ReceiveOp receive) {
          int64_t sender = stage + (function.getKind() == "forward" ? -1 : 1);
          enter(receive, "receive", nameMessage(receive.getIndex(), sender),
                pipelineAxis);
        })
        .Case([&](WaitOp wait) { visitWait(wait); })
        .Default([&](Operation *) { visitComputation(op); });
  }

  std::string nameMessage(uint64_t index, int64_t sender) {
    return llvm::formatv("message {0} of {1}{2}", index, function.getKind(),
                         sender);
  }

  /// Ranks with different graphs still start their collectives in one order.
  void visitStart(Operation *start) {
    auto axis = start->getAttrOfType<StringAttr>("axis");
    std::string &name = names[start] = llvm::formatv(
        "collective {0} of {1}", collectives[axis]++, function.getSymName());
    builder.setInsertionPoint(start);
    leave(start->getOperand(0), "send", name, axis);
  }

  void visitWait(WaitOp wait) {
    Operation *start = wait.getToken().getDefiningOp();
    if (!names.contains(start))
      return;
    if (InspectOp arrival = enter(wait, "receive", names[start],
                                  start->getAttrOfType<StringAttr>("axis")))
      arrival.setSources({findIndex(start->getOperand(0))});
  }

  void visitComputation(Operation *op) {
    if (op->hasTrait<trait::Collective>() && op->hasAttr("activation"))
      return visitStart(op);
    // Buckets are left alone: their members are shown.
    if (isa<ReadOp, StaleOp, StoreOp, DeferOp>(op) ||
        llvm::none_of(op->getResults(), holdsFloats) ||
        llvm::any_of(op->getOperands(), [&](Value operand) {
          return holdsFloats(operand) && findIndex(operand) < 0;
        }))
      return;
    bool moves = op->hasTrait<trait::View>() || op->getNumOperands() == 0 ||
                 isa<ConcatOp, DispatchOp, CombineOp>(op);
    bool isEager = isa<EagerOp, EagerGradOp>(op);
    IsolatedOp alone = moves || isEager ? IsolatedOp() : isolate(op);
    SmallVector<Value> inputs(op->getOperands());
    auto sources = llvm::map_to_vector(
        inputs, [&](Value operand) { return findIndex(operand); });
    for (Size size : alone.symbols) {
      Value &value = sizes[SizeAttr::get(op->getContext(), size)];
      inputs.push_back(value = value ? value : builder.integer(size));
    }
    auto aten = dyn_cast<AtenOp>(op);
    auto site = isEager ? op->getAttrOfType<IntegerAttr>("index") : nullptr;
    for (Value result : op->getResults()) {
      InspectOp shown =
          enter(result, aten ? aten.getOp() : op->getName().stripDialect(),
                site ? std::to_string(site.getInt()) : "");
      if (!shown)
        continue;
      shown.getInputsMutable().assign(inputs);
      shown.setSources(sources);
      shown.setElementwise(op->hasTrait<trait::Elementwise>());
      shown.setMoves(moves);
      if (!alone.text.empty())
        shown.setText(alone.text);
    }
  }

  /// Null if the value has no floats.
  InspectOp show(Value value, StringRef op, const Twine &name, StringRef axis) {
    if (!holdsFloats(value))
      return nullptr;
    auto shown = InspectOp::create(builder, TypeRange(), value);
    shown.setIndex(count++);
    shown.setOp(op);
    shown.setSources({});
    if (std::string text = name.str(); !text.empty())
      shown.setName(text);
    if (!axis.empty())
      shown.setAxis(axis);
    describeBatch(shown);
    return shown;
  }

  InspectOp enter(Value value, StringRef op, const Twine &name,
                  StringRef axis = "") {
    InspectOp shown = show(value, op, name, axis);
    if (shown)
      indices[value] = shown.getIndex();
    return shown;
  }

  void leave(Value value, StringRef op, const Twine &name,
             StringRef axis = "") {
    if (InspectOp shown = show(value, op, name, axis))
      shown.setSources({findIndex(value)});
  }

  void describeBatch(InspectOp shown) {
    ArrayRef<Size> shape = shapeOf(shown.getValue());
    // A fixed number of rows may equal any other size.
    if (!rows || shape.empty() || (rows->getConstant() && shape[0] != *rows))
      return;
    const Size *dim = llvm::find(shape, *rows);
    if (dim == shape.end() && !sortsTokens) {
      shown.setFlattened(true);
      dim = llvm::find_if(shape, [&](Size size) {
        return divideExactly(size, *rows).has_value();
      });
    }
    if (dim != shape.end())
      shown.setBatchDim(dim - shape.begin());
  }

  int64_t findIndex(Value value) const { return indices.lookup_or(value, -1); }

  Builder builder;
  std::optional<Size> rows;
  bool sortsTokens = false;
  uint32_t count = 0;
  DenseMap<Value, int64_t> indices;
  /// By stage and slot.
  DenseMap<std::pair<int64_t, uint64_t>, int64_t> saved;
  DenseMap<Operation *, std::string> names;

  FuncOp function;
  /// How many it has started along each axis.
  DenseMap<Attribute, int64_t> collectives;
  DenseMap<Attribute, Value> sizes;
};

struct InspectValuesPass : impl::InspectValuesBase<InspectValuesPass> {
  void runOnOperation() override {
    Inspector inspector(getOperation());
    for (FuncOp function : getOperation().getOps<FuncOp>())
      if (llvm::is_contained({"forward", "backward", "weight_grad"},
                             function.getKind()))
        inspector.run(function);
  }
};

} // namespace
} // namespace dsx
