// Gives each rank some of the experts, and sends every row to its expert's rank
// and back.
//
// Two propagations find what changes size: the weights' dimension of experts,
// and the dimension of the sorted rows. Ranks along ep have different batches,
// so neither can be gathered where an op has no rule.

#include "passes/Passes.h"
#include "passes/analysis/Liveness.h"
#include "passes/sharding/MeshPartition.h"
#include "passes/sharding/Pieces.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_EXPERTPARALLEL
#include "passes/Passes.h.inc"

namespace {

using Resizing = function_ref<Shape(SplitAttr, ArrayRef<Size>)>;

/// The values that a propagation reached from `seeds`, with their splits.
llvm::MapVector<Value, SplitAttr>
flood(Propagation &plan, ArrayRef<Value> seeds, SplitAttr split) {
  llvm::MapVector<Value, SplitAttr> reached;
  plan.shardings.clear();
  for (Value seed : seeds) {
    reached[seed] = split;
    plan.seed(seed, split);
  }
  plan.run();
  for (auto &[op, sharding] : plan.shardings)
    for (auto [port, placement] : llvm::enumerate(sharding.ports))
      if (placement.split)
        reached.insert({getPort(op, port), placement.split});
  return reached;
}

/// Gives the values their new shapes. Fails at an op, other than a barrier,
/// that would be left with the old one.
LogicalResult resize(const llvm::MapVector<Value, SplitAttr> &reached,
                     const Propagation &plan, Resizing getShape,
                     StringRef what) {
  auto follows = [&](Operation *op, size_t port, SplitAttr split) {
    auto sharding = plan.shardings.find(op);
    return plan.barriers.contains(op) ||
           (sharding != plan.shardings.end() &&
            sharding->second.ports[port].split == split);
  };
  auto refuse = [&](Operation *op) {
    return emitError(op->getLoc())
           << op->getName().getStringRef() << " needs all of " << what
           << " at once, which ep spreads over the ranks; drop ep, "
              "or keep this out of the model";
  };
  for (auto [value, split] : reached) {
    Operation *producer = value.getDefiningOp();
    Shape shape = getShape(split, shapeOf(value));
    // A filler may have other users, so those within get a copy.
    bool fills = plan.floats(producer) &&
                 isa<ConstantOp, BroadcastOp>(producer) &&
                 llvm::all_of(producer->getOperands(), [](Value input) {
                   return typeOf(input).getNumElements() == 1;
                 });
    if (!fills && !follows(producer,
                           producer->getNumOperands() +
                               cast<OpResult>(value).getResultNumber(),
                           split))
      return refuse(producer);
    for (OpOperand &use : llvm::make_early_inc_range(value.getUses())) {
      bool within = follows(use.getOwner(), use.getOperandNumber(), split);
      if (!fills && !within)
        return refuse(use.getOwner());
      Builder builder(use.getOwner());
      if (fills && within && !isa<DispatchOp>(use.getOwner()))
        use.set(cloneWith(builder, producer, producer->getOperands(), {shape})
                    ->getResult(0));
    }
    if (!fills)
      value.setType(typeOf(value).withShape(shape));
  }
  return success();
}

/// The ops of one dsx.route.
class Layer {
public:
  Layer(RouteOp route, MeshAxis axis, int64_t number)
      : route(route), axis(axis), users(route->getUsers()),
        rows(shapeOf(route.getOrder())[0]),
        experts(shapeOf(route.getCounts())[0]),
        arrived(Size::measured(number, rows)),
        byExpert(SplitAttr::make(axis, 0, {{experts, 1}})) {}

  LogicalResult splitRows(Propagation &plan) {
    SmallVector<Value> seeds;
    plan.barriers = {route};
    for (Operation *op : users) {
      if (isa<DispatchOp, CombineOp>(op))
        plan.barriers.insert(op);
      if (isa<DispatchOp>(op))
        seeds.push_back(op->getResult(0));
      else if (isa<CombineOp, GroupedMatmulOp, GroupedMatmulGradOp>(op))
        seeds.push_back(op->getOperand(0));
      else
        return op->emitOpError("uses a route, which ep changes");
    }
    auto replaceRows = [&](SplitAttr split, ArrayRef<Size> shape) {
      Shape result(shape);
      Size &size = result[split.getDim()];
      size = divideExactly(size, rows).value_or(1) * arrived;
      return result;
    };
    SplitAttr asOne = SplitAttr::make({axis.name, 1}, 0, {{rows, 1}});
    return resize(flood(plan, seeds, asOne), plan, replaceRows,
                  "the experts' rows");
  }

  /// The values with a dimension of experts: weights and their gradients.
  void listWeights(SmallVectorImpl<Value> &weights) const {
    for (Operation *op : users)
      if (auto matmul = dyn_cast<GroupedMatmulOp>(op))
        weights.push_back(matmul.getWeights());
      else if (isa<GroupedMatmulGradOp>(op))
        weights.push_back(op->getResult(0));
  }

  /// Rows arrive by the rank that sent them, and are sorted by expert again.
  void connect() {
    Builder builder(route);
    builder.setInsertionPointAfter(route);
    Size each = ceilDiv(experts, axis.size), ranks = axis.size;
    Value sent = builder.reshape(
        builder.pad(route.getCounts(), 0, 0, each * ranks), {ranks, each});
    SplitAttr byRank = SplitAttr::make(axis, 0, {{ranks, 1}});
    Value received = reshard(builder, builder.reshape(sent, {1, ranks, each}),
                             axis.name, {byRank}, {byRank.withDim(1)});
    received = builder.reshape(received, {ranks, each});
    TensorType list = route.getOrder().getType().withShape({arrived});
    auto again = RouteOp::create(
        builder, list,
        list.withShape(byExpert.getPiece(experts, byExpert.getOwnPlace())),
        MeasureOp::create(builder, list, received));

    for (Operation *op : users) {
      builder.setInsertionPoint(op);
      builder.setLoc(op->getLoc());
      if (!isa<DispatchOp, CombineOp>(op)) {
        op->setOperand(2, again.getCounts());
        continue;
      }
      TensorType type = typeOf(op->getResult(0));
      TensorType here = type.withShape({rows, type.getShape()[1]});
      TensorType there = type.withShape({arrived, type.getShape()[1]});
      Value value = op->getOperand(0);
      if (isa<DispatchOp>(op)) {
        value = DispatchOp::create(builder, here, value, route.getOrder());
        value = MigrateOp::create(builder, there, value, sent, received,
                                  again.getOrder(), axis.name);
        op->setOperands({value, again.getOrder()});
      } else {
        value = CombineOp::create(builder, there, value, again.getOrder());
        op->setOperand(0, MigrateOp::create(builder, here, value, received,
                                            sent, again.getOrder(), axis.name));
      }
    }
  }

  RouteOp route;
  MeshAxis axis;
  SmallVector<Operation *> users;
  Size rows, experts, arrived;
  SplitAttr byExpert;
};

/// Layers may share weights, so all of one count of experts go together.
LogicalResult splitWeights(FuncOp step, ArrayRef<Layer> layers,
                           Propagation &plan, ParameterSplits &splits) {
  llvm::MapVector<SplitAttr, SmallVector<Value>> seeds;
  plan.barriers.clear();
  for (const Layer &layer : layers) {
    layer.listWeights(seeds[layer.byExpert]);
    plan.barriers.insert_range(layer.users);
  }
  auto getPiece = [](SplitAttr split, ArrayRef<Size> shape) {
    return split.getPiece(shape, split.getOwnPlace());
  };
  for (auto &[split, weights] : seeds) {
    auto reached = flood(plan, weights, split);
    if (failed(resize(reached, plan, getPiece, "the experts' weights")))
      return failure();
    for (WeightOp weight : step.getOps<WeightOp>())
      if (SplitAttr own = reached.lookup(weight))
        splits[weight.getTargetAttr()] = own;
  }
  return success();
}

/// Fails if an earlier compile stored the parameters otherwise.
LogicalResult storeWeights(ModuleOp module, const ParameterSplits &splits) {
  ParameterSplits stored = declareSplits(module, expertAxis, splits);
  WalkResult walked = module.walk([&](WeightOp weight) -> WalkResult {
    if (stored.lookup(weight.getTargetAttr()) ==
        splits.lookup(weight.getTargetAttr()))
      return success();
    return emitError(weight.getLoc())
           << "`" << weight.getTarget()
           << "` holds experts in one call of the model and not in another; "
              "let the first call use all layers of experts, or drop ep";
  });
  return failure(walked.wasInterrupted());
}

struct ExpertParallelPass : impl::ExpertParallelBase<ExpertParallelPass> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(splitStep(getOperation(), expertAxis, ranks,
                         std::bind_front(&ExpertParallelPass::split, this))))
      signalPassFailure();
  }

  LogicalResult split(FuncOp step, MeshAxis axis) {
    ModuleOp module = getOperation();
    SmallVector<Layer, 0> layers;
    int64_t measured = 0;
    for (MeasureOp own : step.getOps<MeasureOp>())
      measured = std::max(measured, own.getIndex() + 1);
    for (RouteOp route : step.getOps<RouteOp>())
      layers.emplace_back(route, axis, measured++);
    if (layers.empty() && !hasFixedLayout(module))
      return emitError(UnknownLoc::get(&getContext()))
             << "ep=" << axis.size
             << " finds nothing to split: this model has no experts that dsx "
                "knows, from transformers or dsx.nn.MoE. Use that layer, or "
                "drop ep";
    module->setAttr(meshAttrName, getMesh(module).withAxis(expertAxis, ranks));
    Propagation plan(step, /*splitsWeights=*/true);
    ParameterSplits splits;
    if (failed(splitWeights(step, layers, plan, splits)) ||
        failed(storeWeights(module, splits)))
      return failure();
    for (Layer &layer : layers)
      if (failed(layer.splitRows(plan)))
        return failure();
    for (Layer &layer : layers)
      layer.connect();
    eraseDeadOps(step);
    return success();
  }
};

} // namespace
} // namespace dsx
