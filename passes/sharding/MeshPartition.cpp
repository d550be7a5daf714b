// A change of placement is a dsx.reshard, or needs no other rank. The edges of
// the function decide how state and outputs lie.

#include "passes/sharding/MeshPartition.h"

#include "passes/Remarks.h"
#include "passes/sharding/Partition.h"

#include "llvm/Support/FormatVariadic.h"

#include <map>

using namespace mlir;

namespace dsx {
namespace {

ArrayAttr append(MLIRContext *context, ArrayAttr list, Attribute item) {
  SmallVector<Attribute> items;
  if (list)
    items.assign(list.getValue());
  items.push_back(item);
  return ArrayAttr::get(context, items);
}

/// Writes the two functions that take an output from its pieces to the whole,
/// and its cotangent back.
void writeConversions(OutputOp output) {
  auto module = output->getParentOfType<ModuleOp>();
  auto splits = llvm::to_vector(output.getSplitsAttr().getAsRange<SplitAttr>());
  Builder builder(output);
  TensorType type = output.getValue().getType();
  for (StringRef kind : {"whole", "piece"}) {
    std::string name = llvm::formatv("output{0}_{1}", output.getIndex(), kind);
    if (Operation *earlier = module.lookupSymbol(name))
      earlier->erase();
    builder.setInsertionPointToEnd(module.getBody());
    auto function = FuncOp::create(builder, name, nullptr);
    builder.setInsertionPointToEnd(&function.getRegion().emplaceBlock());
    Value value = InputOp::create(builder, type, 0, output.getNameAttr());
    if (kind == "whole")
      for (SplitAttr split : llvm::reverse(splits))
        value = reshard(builder, value, split.getAxis(), {split}, {});
    else
      for (SplitAttr split : splits)
        value = cutPiece(builder, value, split, split.getOwnPlace());
    OutputOp::create(builder, value, 0, output.getNameAttr(), nullptr);
    type = typeOf(value);
  }
}

class MeshPartition final : public Partition {
public:
  MeshPartition(FuncOp function, StringAttr axis, const Propagation &plan,
                const ParameterSplits &stored)
      : Partition(function, plan, Size::place(axis)), axis(axis),
        stored(stored),
        // Beside a loss, other outputs are seldom read.
        leavesOutputs(
            llvm::any_of(function.getOps<OutputOp>(), [](OutputOp op) {
              return shapeOf(op.getValue()).empty();
            })) {}

  void report(ModuleOp module) {
    for (auto &[name, costs] : unsplit) {
      std::string others =
          costs.size() > 1
              ? llvm::formatv(" and {0} more", costs.size() - 1).str()
              : "";
      addRemark(module, name + " cannot be split over " + axis.getValue() +
                            ", so each rank runs it whole, after gathering " +
                            costs.front() + others);
    }
  }

private:
  void note(Value value, TensorSharding placement) override {
    if (!placement.isWhole())
      value.setType(typeOf(value).withAxis({axis, placement.partial
                                                      ? LayoutKind::Partial
                                                      : LayoutKind::Varying}));
  }

  Parts convert(const Parts &parts, TensorSharding from,
                TensorSharding to) override {
    Value given = parts.front(), value;
    if (to.partial && from.split) {
      value = padPiece(builder, given, from.split, places.front());
    } else if (to.partial) {
      Value isFirst = builder.map<EqOp>(builder.integer(places.front()),
                                        builder.integer(0));
      value = builder.map<SelectOp>(isFirst, given, builder.scalar(0, given));
    } else if (from.isWhole()) {
      value = cutPiece(builder, given, to.split, places.front());
    } else {
      value = reshard(builder, given, axis, from, to);
    }
    if (value != given)
      note(value, to);
    return {value};
  }

  void rewriteOutput(OutputOp output) {
    SplitAttr split =
        leavesOutputs ? findHome(output.getValue()).split : nullptr;
    rewriteAs(output, {{{split}}});
    if (!split)
      return;
    outputs[output.getIndex()] = split;
    auto local = cast<OutputOp>(output->getPrevNode());
    local.setSplitsAttr(
        append(axis.getContext(), local.getSplitsAttr(), split));
    writeConversions(local);
  }

  void noteUnsplit(Operation *op) {
    auto gathered = llvm::find_if(op->getOperands(), [&](Value operand) {
      TensorSharding home = findHome(operand);
      return home.split || (home.partial && isa<AtenOp>(op));
    });
    if (gathered == op->operand_end() || !plan.isInForward(op) ||
        !op->getNumResults() || plan.barriers.contains(op))
      return;
    auto aten = dyn_cast<AtenOp>(op);
    unsplit[(aten ? aten.getOp() : op->getName().getStringRef()).str()]
        .push_back(describe((*gathered).getType()) + ": " +
                   describe(op->getLoc()));
  }

  void rewrite(Operation *op) override {
    if (auto output = dyn_cast<OutputOp>(op))
      return rewriteOutput(output);
    if (auto cotangent = dyn_cast<CotangentOp>(op))
      return rewriteAs(op, {{{outputs.lookup(cotangent.getIndex())}}});
    if (auto weight = dyn_cast<WeightOp>(op))
      return rewriteAs(op, {{{stored.lookup(weight.getTargetAttr())}}});
    // The ranks that have all of a parameter add up its gradient by the bucket.
    if (auto gradient = dyn_cast<GradientOp>(op)) {
      SplitAttr split = stored.lookup(gradient.getTargetAttr());
      return rewriteAs(op, {{{split, !split}}});
    }
    if (auto pin = dyn_cast<PinOp>(op); pin && pin.getSplit().getAxis() == axis)
      return define(pin, {pin.getSplit()},
                    get(pin.getInput(), {pin.getSplit()}));
    if (hasOwnEffects(op))
      return rewriteDraw(op);
    if (!plan.shardings.contains(op))
      noteUnsplit(op);
    Partition::rewrite(op);
  }

  /// Each rank has a generator of its own, so the first one's numbers count.
  void rewriteDraw(Operation *op) {
    noteUnsplit(op);
    auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
      return get(operand, {}).front();
    });
    Operation *own = cloneWith(builder, op, operands, {});
    for (auto [result, drawn] :
         llvm::zip(op->getResults(), own->getResults())) {
      bool isTicket = isa<EagerOp>(op) && result.getResultNumber() == 0;
      define(result, {},
             {isTicket ? drawn : reshard(builder, drawn, axis, {}, {})});
    }
  }

  StringAttr axis;
  const ParameterSplits &stored;
  bool leavesOutputs;
  DenseMap<uint64_t, SplitAttr> outputs;
  /// By the name of an op without a rule: what it gathers, and where.
  std::map<std::string, SmallVector<std::string>> unsplit;
};

/// Rows that each rank has sorted by itself are no piece of those that one
/// would sort for all. So either all ops of a route have the same rows, or all
/// rows.
void settleRoutes(FuncOp step, Propagation &plan) {
  auto getRows = [&](Operation *op) {
    SplitAttr split = plan.shardings.contains(op)
                          ? plan.shardings[op].ports[0].split
                          : nullptr;
    return split && split.getDim() == 0 ? split : nullptr;
  };
  DenseSet<Operation *> settled;
  for (RouteOp route : step.getOps<RouteOp>()) {
    SmallVector<Operation *> ops(route->getUsers());
    ops.push_back(route);
    if (llvm::all_equal(llvm::map_range(ops, getRows)))
      settled.insert_range(ops);
  }
  for (Operation &op : *step.getBody())
    if (isa<RouteOp, DispatchOp, CombineOp, GroupedMatmulOp,
            GroupedMatmulGradOp>(op) &&
        getRows(&op) && !settled.contains(&op))
      plan.shardings.erase(&op);
}

void indexRandomNumbers(FuncOp step) {
  for (RandomOp random : llvm::to_vector(step.getOps<RandomOp>())) {
    Builder builder(random);
    ArrayRef<Size> shape = shapeOf(random);
    Value index = builder.integer(0);
    for (int64_t dim = 0; dim < std::ssize(shape); ++dim)
      index = builder.map<AddOp>(
          index, builder.map<MulOp>(
                     builder.iota(shape, dim),
                     builder.integer(product(shape.drop_front(dim + 1)))));
    random->replaceAllUsesWith(
        HashOp::create(builder, random.getType(), index, random.getStream()));
    random.erase();
  }
}

} // namespace

LogicalResult splitStep(ModuleOp module, StringRef axisName, int64_t ranks,
                        function_ref<LogicalResult(FuncOp, MeshAxis)> split) {
  auto step = module.lookupSymbol<FuncOp>("step");
  if (!step || ranks <= 1)
    return success();
  MeshAxis axis{StringAttr::get(module.getContext(), axisName), ranks};
  if (getMesh(step).getAxisSize(axis.name))
    return step.emitOpError("is already split along ") << axis.name;
  for (Operation &op : *step.getBody()) {
    if (isa<CallOp, ReadOp, PackOp, FusionOp, SaveOp, SavedOp, MigrateOp>(op) ||
        op.hasTrait<trait::Collective>())
      return op.emitOpError(
          "cannot be split; that pass needs inlined IR without buckets");
    auto pin = dyn_cast<PinOp>(op);
    if (pin && pin.getSplit().getAxis() == axis.name &&
        pin.getSplit().getRanks() != axis.size)
      return op.emitOpError()
             << "needs " << axis.name.getValue() << "="
             << pin.getSplit().getRanks() << ", not " << axis.size;
  }
  if (sharesBatch(axis.name))
    indexRandomNumbers(step);
  return split(step, axis);
}

void seedPins(FuncOp step, MeshAxis axis, Propagation &plan) {
  for (PinOp pin : step.getOps<PinOp>())
    if (SplitAttr split = pin.getSplit(); split.getAxis() == axis.name)
      plan.assign(pin, {{{split}, {split}}});
  plan.run();
}

bool hasFixedLayout(ModuleOp module) {
  return !module.getOps<BucketOp>().empty();
}

ParameterSplits declareSplits(ModuleOp module, StringRef axis,
                              ParameterSplits splits) {
  if (hasFixedLayout(module))
    splits.clear();
  for (BucketOp bucket : module.getOps<BucketOp>())
    if (ArrayAttr fixed = bucket.getSplitsAttr())
      for (auto [member, own] : llvm::zip(bucket.getMembers(), fixed))
        splits[member] = findSplit(cast<ArrayAttr>(own), axis);
  for (ParameterOp parameter : module.getOps<ParameterOp>())
    if (SplitAttr split = splits.lookup(FlatSymbolRefAttr::get(parameter)))
      parameter.setSplitsAttr(
          append(split.getContext(), parameter.getSplitsAttr(), split));
  return splits;
}

void partitionOverMesh(FuncOp step, MeshAxis axis, Propagation &plan) {
  settleRoutes(step, plan);
  auto module = step->getParentOfType<ModuleOp>();
  module->setAttr(meshAttrName, getMesh(module).withAxis(axis.name, axis.size));
  auto getWanted = [&](WeightOp weight) {
    auto sharding = plan.shardings.find(weight);
    return sharding == plan.shardings.end() ? nullptr
                                            : sharding->second.ports[0].split;
  };
  ParameterSplits wanted;
  for (WeightOp weight : step.getOps<WeightOp>())
    wanted.try_emplace(weight.getTargetAttr(), getWanted(weight));
  ParameterSplits stored = declareSplits(module, axis.name, wanted);
  for (WeightOp weight : step.getOps<WeightOp>())
    if (SplitAttr kept = stored.lookup(weight.getTargetAttr());
        hasFixedLayout(module) && kept && kept != getWanted(weight))
      addRemark(module, "`" + weight.getTarget() +
                            "` is split as the first call needed it, and is "
                            "moved at each use");
  MeshPartition partition(step, axis.name, plan, stored);
  partition.run();
  partition.report(module);
  // What counts the targets is small, but may use weights.
  if (auto targets = module.lookupSymbol<FuncOp>("targets"))
    MeshPartition(targets, axis.name, Propagation(targets, false), stored)
        .run();
}

} // namespace dsx
