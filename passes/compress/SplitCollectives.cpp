// Takes collectives apart into hops: within and across hosts, and for a codec
// into a sum and a gather.

#include "dialect/Builder.h"
#include "passes/Passes.h"
#include "passes/analysis/Liveness.h"
#include "passes/analysis/WeightGathers.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_SPLITCOLLECTIVES
#include "passes/Passes.h.inc"

namespace {

/// Builds the hops that replace one collective, each with its attributes.
class Hops {
public:
  explicit Hops(Operation *start)
      : builder(start), attributes(start->getAttrDictionary()) {
    attributes.erase("axis");
    attributes.erase("target");
  }

  template <typename Op>
  Value hop(Value input, StringAttr axis, LayoutKind to, Size length) {
    return builder.collective<Op>(
        input, axis, typeOf(input).withShape({length}).withAxis({axis, to}),
        attributes.getAttrs());
  }
  Value gather(Value slice, StringAttr axis, int64_t ranks) {
    return hop<AllGatherOp>(slice, axis, LayoutKind::Replicated,
                            shapeOf(slice)[0] * ranks);
  }
  Value scatter(Value terms, StringAttr axis, int64_t ranks) {
    return hop<ReduceScatterOp>(terms, axis, LayoutKind::Split,
                                ceilDiv(shapeOf(terms)[0], ranks));
  }

  /// An all-reduce as a scatter and a gather, with `between` on the slices.
  Value sumInSlices(Value terms, StringAttr axis, int64_t ranks,
                    function_ref<Value(Value)> between) {
    Size length = shapeOf(terms)[0];
    Value padded =
        builder.pad(builder.own(terms), 0, 0, ceilDiv(length, ranks) * ranks);
    padded =
        builder.reinterpret(padded, typeOf(terms).withShape(shapeOf(padded)));
    Value slice = between(scatter(padded, axis, ranks));
    return builder.slice(gather(slice, axis, ranks), 0, 0, length);
  }

  /// Reorders `rows` x `columns` slices column by column.
  Value interleave(Value flat, int64_t rows, int64_t columns) {
    Size length = shapeOf(flat)[0];
    Value grid =
        builder.reshape(flat, {rows, columns, ceilDiv(length, rows * columns)});
    return builder.reshape(builder.transpose(grid, {1, 0, 2}), {length});
  }

  Builder builder;
  NamedAttrList attributes;
};

WaitOp findWait(Operation *start) { return cast<WaitOp>(*start->user_begin()); }

void replace(Operation *start, Hops &hops, Value result) {
  WaitOp wait = findWait(start);
  wait.replaceAllUsesWith(hops.builder.reinterpret(result, wait.getType()));
  wait.erase();
  start->erase();
}

/// A refresh gathers in place, which neither hops nor a codec can.
void spellOut(RefreshOp refresh, BucketOp bucket) {
  Hops hops(refresh);
  Builder &builder = hops.builder;
  TensorType whole = bucket.getGatheredType();
  Value slice = StaleOp::create(builder, bucket.getType(), refresh.getTarget());
  Value all = hops.gather(builder.cast(slice, whole.getElementType()),
                          refresh.getAxisAttr(), countRanks(refresh));
  replace(refresh, hops,
          StoreOp::create(builder, whole, refresh.getTarget(), all));
}

void splitAllReduce(AllReduceOp reduce) {
  Hops hops(reduce);
  Builder &builder = hops.builder;
  StringAttr axis = reduce.getAxisAttr();
  int64_t ranks = countRanks(reduce);
  Value terms = reduce.getInput();
  if (!reduce.getActivation())
    return replace(reduce, hops,
                   hops.sumInSlices(terms, axis, ranks, std::identity()));
  ArrayRef<Size> shape = shapeOf(terms);
  Value rows =
      builder.reshape(terms, {product(shape.drop_back()), shape.back()});
  auto split = SplitAttr::make({axis, ranks}, 0, {{shapeOf(rows)[0], 1}});
  TensorType whole = findWait(reduce).getType().withShape(shapeOf(rows));
  TensorType piece =
      whole.withShape(split.getPiece(shapeOf(rows), split.getOwnPlace()))
          .withAxis({axis, LayoutKind::Varying});
  NamedAttrList to = hops.attributes, from = hops.attributes;
  to.set("to", split);
  from.set("from", split);
  rows = builder.collective<ReduceScatterOp>(rows, axis, piece, to.getAttrs());
  rows = builder.collective<AllGatherOp>(rows, axis, whole, from.getAttrs());
  replace(reduce, hops, builder.reshape(rows, shape));
}

/// Hosts exchange as little as they can: sums after their own ranks have added
/// up, and slices before their own ranks share them.
class Hierarchy {
public:
  explicit Hierarchy(bool hostCopy) : hostCopy(hostCopy) {}

  void split(Operation *start, const Levels &levels) {
    Hops hops(start);
    MeshAttr mesh = getMesh(start);
    int64_t inHost = mesh.getAxisSize(levels.within),
            hosts = mesh.getAxisSize(levels.across);
    Value value = start->getOperand(0);
    LayoutKind kind = typeOf(value).getLayout(levels.whole).kind;
    value = hops.builder.reinterpret(
        value, typeOf(value)
                   .withAxis({levels.whole, LayoutKind::Replicated})
                   .withAxis({levels.within, kind})
                   .withAxis({levels.across, kind}));
    if (isa<AllGatherOp>(start)) {
      value =
          hops.gather(gatherAcross(hops, start, value, levels.across, hosts),
                      levels.within, inHost);
      value = hops.interleave(value, inHost, hosts);
    } else if (isa<ReduceScatterOp>(start)) {
      value = hops.scatter(hops.interleave(value, hosts, inHost), levels.within,
                           inHost);
      value = hops.scatter(value, levels.across, hosts);
    } else {
      value = hops.sumInSlices(value, levels.within, inHost, [&](Value slice) {
        return hops.hop<AllReduceOp>(slice, levels.across,
                                     LayoutKind::Replicated, shapeOf(slice)[0]);
      });
    }
    replace(start, hops, value);
  }

private:
  /// With a host copy, the backward takes this hop's result from the forward.
  Value gatherAcross(Hops &hops, Operation *start, Value slice, StringAttr axis,
                     int64_t hosts) {
    auto function = start->getParentOfType<FuncOp>();
    ReadOp read = hostCopy ? findGatheredRead(start) : nullptr;
    if (auto kept = read ? copies.find(read.getTarget()) : copies.end();
        kept != copies.end() && function.getKind() == "backward")
      return SavedOp::create(hops.builder, kept->second.getValue().getType(),
                             kept->second.getIndex());
    Value share = hops.gather(slice, axis, hosts);
    if (read && function.getKind() == "forward") {
      uint64_t index = 0;
      for (SaveOp save : function.getOps<SaveOp>())
        index = std::max(index, save.getIndex() + 1);
      copies[read.getTarget()] = SaveOp::create(hops.builder, share, index);
    }
    return share;
  }

  bool hostCopy;
  DenseMap<StringRef, SaveOp> copies;
};

struct SplitCollectivesPass : impl::SplitCollectivesBase<SplitCollectivesPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (hostRanks > 1)
      module->setAttr(hostRanksAttrName,
                      mlir::Builder(module).getI64IntegerAttr(hostRanks));
    SmallVector<Levels> all = listLevels(module);
    if (all.empty())
      module->removeAttr(hostRanksAttrName);
    auto findLevels = [&](Attribute axis) -> const Levels * {
      const auto *found = std::ranges::find(all, axis, &Levels::whole);
      return found == all.end() ? nullptr : found;
    };

    for (BucketOp bucket : module.getOps<BucketOp>())
      if (bucket.getResident() &&
          (copyWeights || findLevels(bucket.getSplitAxis())))
        bucket.setCopied(true);
    SymbolTable symbols(module);
    for (RefreshOp refresh : list<RefreshOp>())
      if (auto bucket = symbols.lookup<BucketOp>(refresh.getTarget());
          bucket.getCopied())
        spellOut(refresh, bucket);

    Hierarchy hierarchy(hostCopy && module.lookupSymbol("backward"));
    for (Operation *start : list<Operation *>()) {
      Operation *source = findCarriedBucket(start);
      if (!source || !isa<AllGatherOp, AllReduceOp, ReduceScatterOp>(start))
        continue;
      const Levels *levels = findLevels(start->getAttr("axis"));
      if (levels || start->hasAttr("codec"))
        start->setAttr(
            "label",
            source->getAttrOfType<FlatSymbolRefAttr>("target").getAttr());
      if (levels)
        hierarchy.split(start, *levels);
    }
    for (AllReduceOp reduce : list<AllReduceOp>())
      if (reduce.getCodecAttr())
        splitAllReduce(reduce);
    for (FuncOp function : module.getOps<FuncOp>())
      eraseDeadOps(function);
  }

  /// The collectives of one kind that are awaited.
  template <typename Op>
  SmallVector<Op> list() {
    SmallVector<Op> starts;
    getOperation().walk([&](Op op) {
      if (op->template hasTrait<trait::Collective>() && op->hasOneUse())
        starts.push_back(op);
    });
    return starts;
  }
};

} // namespace
} // namespace dsx
