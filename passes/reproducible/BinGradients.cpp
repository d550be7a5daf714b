// Replaces each sum of gradients that a layout could reorder with a binned sum:
// over micro-batches, over data ranks, and over the stages that share a weight.

#include "dialect/Builder.h"
#include "passes/Passes.h"
#include "passes/analysis/Liveness.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_BINGRADIENTS
#include "passes/Passes.h.inc"

namespace {

/// The binned sum that a rank carries for one bucket.
class BinnedSum {
public:
  BinnedSum(BucketOp bucket, int64_t index)
      : bucket(bucket), index(index), mesh(getMesh(bucket)) {
    // As without this pass, a rank holds whole gradients if it has the room.
    if (!bucket.getAccumulated() &&
        !bucket->getParentOp()->hasAttr(keepsDeferredAttrName))
      scatteredOver = bucket.getSplitAxis();
    type = (scatteredOver ? bucket.getType() : bucket.getWholeType())
               .withLayout({})
               .withElementType(IntegerType::get(bucket.getContext(), 64));
    for (const MeshAxis &axis : mesh.getDataAxes())
      type = type.withAxis({axis.name, LayoutKind::Varying});
  }

  /// Adds one micro-batch's terms, in the place of their reduction.
  void add(PackOp pack) {
    Builder builder(pack);
    SmallVector<Value> rounds = separate(builder, pack);
    eraseWithUsers(pack);
    builder.setInsertionPointAfterValue(rounds.back());
    for (Value &terms : rounds) {
      terms = builder.reinterpret(
          terms,
          type.withShape(shapeOf(terms)).withElementType(elementOf(terms)));
      if (scatteredOver)
        terms = exchange(builder, terms, scatteredOver);
    }
    Value width = getWidth(builder);
    Value sum = CarriedOp::create(builder, type, index);
    for (Value terms : rounds) {
      terms = builder.cast(terms, builder.getF32Type());
      terms =
          BinOp::create(builder, type.withShape(shapeOf(terms)), terms, width);
      // A reshape in between would end the kernel.
      if (scatteredOver)
        terms = builder.reduce("binned", terms, {0});
      sum =
          builder.map<BinnedAddOp>(builder.reshape(sum, shapeOf(terms)), terms);
    }
    CarryOp::create(builder, builder.reshape(sum, type.getShape()), index);
  }

  /// Gives the bucket the sum over all ranks, and empties this rank's.
  void finish(Builder &builder) {
    Value sum = CarriedOp::create(builder, type, index);
    // The axes whose ranks all need the result, and its length before each.
    SmallVector<std::pair<StringAttr, Size>> shared;
    for (StringAttr axis : bucket.getSumAxes()) {
      if (axis == scatteredOver)
        continue;
      Size length = product(shapeOf(sum));
      if (axis != bucket.getSplitAxis())
        shared.emplace_back(axis, length);
      int64_t ranks = mesh.getAxisSize(axis);
      sum = builder.pad(flatten(builder, sum), 0, 0,
                        ceilDiv(length, ranks) * ranks);
      sum = builder.reduce("binned", exchange(builder, sum, axis), {0});
    }
    if (SmallVector<int64_t> holders = bucket.getHolders();
        holders.size() > 1) {
      sum = gather(builder, builder.reshape(sum, {1, product(shapeOf(sum))}),
                   builder.getStringAttr(pipelineAxis), holders);
      sum = builder.reduce("binned", sum, {0});
    }
    sum = UnbinOp::create(builder,
                          typeOf(sum).withElementType(builder.getF32Type()),
                          sum, getWidth(builder));
    sum =
        flatten(builder, builder.cast(sum, bucket.getType().getElementType()));
    for (auto [axis, length] : llvm::reverse(shared))
      sum = builder.slice(gather(builder, sum, axis), 0, 0, length);
    AccumulateOp::create(builder, bucket.getSymName(),
                         builder.reinterpret(sum, bucket.getType()),
                         APFloat(1.0));
    CarryOp::create(builder, builder.constant(0, type), index);
  }

private:
  static Value flatten(Builder &builder, Value value) {
    return builder.reshape(value, {product(shapeOf(value))});
  }

  static Value getWidth(Builder &builder) {
    return BinWidthOp::create(builder,
                              deriveType(builder.getI32Type(), {}, {}));
  }

  /// Packs in which no member stands twice.
  static SmallVector<Value> separate(Builder &builder, PackOp pack) {
    SmallVector<std::pair<SmallVector<Value>, SmallVector<Attribute>>> rounds(
        1);
    DenseMap<Attribute, size_t> seen;
    for (auto [input, member] :
         llvm::zip(pack.getInputs(), pack.getMembers())) {
      size_t round = seen[member]++;
      rounds.resize(std::max(rounds.size(), round + 1));
      rounds[round].first.push_back(input);
      rounds[round].second.push_back(member);
    }
    return llvm::map_to_vector(rounds, [&](const auto &round) -> Value {
      return PackOp::create(builder, pack.getType(), pack.getTarget(),
                            round.first, builder.getArrayAttr(round.second));
    });
  }

  /// A row from each rank along `axis`, with its elements of this rank's slice.
  Value exchange(Builder &builder, Value flat, StringAttr axis) {
    int64_t ranks = mesh.getAxisSize(axis);
    Value rows =
        builder.reshape(flat, {ranks, ceilDiv(shapeOf(flat)[0], ranks)});
    return builder.collective<AllToAllOp>(rows, axis, typeOf(rows),
                                          {{"label", bucket.getSymNameAttr()}});
  }

  Value gather(Builder &builder, Value piece, StringAttr axis,
               ArrayRef<int64_t> among = {}) {
    SmallVector<NamedAttribute> attributes{{"label", bucket.getSymNameAttr()}};
    if (!among.empty())
      attributes.emplace_back("among", builder.getDenseI64ArrayAttr(among));
    Shape shape(shapeOf(piece));
    shape[0] =
        shape[0] * (among.empty() ? mesh.getAxisSize(axis) : std::ssize(among));
    return builder.collective<AllGatherOp>(
        builder.relay(piece, {axis, LayoutKind::Split}), axis,
        typeOf(piece).withShape(shape).withAxis({axis, LayoutKind::Replicated}),
        attributes);
  }

  BucketOp bucket;
  int64_t index;
  MeshAttr mesh;
  /// The axis over which each micro-batch's terms are sent, if there is one.
  StringAttr scatteredOver;
  TensorType type;
};

struct BinGradientsPass : impl::BinGradientsBase<BinGradientsPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    SymbolTable symbols(module);
    llvm::MapVector<BucketOp, BinnedSum> sums;
    for (auto [index, bucket] : llvm::enumerate(module.getOps<BucketOp>()))
      sums.try_emplace(bucket, bucket, static_cast<int64_t>(index));
    module->removeAttr(keepsDeferredAttrName);
    bool trains = false;
    for (FuncOp function : module.getOps<FuncOp>()) {
      trains |= function.getKind() == "backward";
      for (PackOp pack : llvm::to_vector(function.getOps<PackOp>()))
        sums.find(symbols.lookup<BucketOp>(pack.getTarget()))->second.add(pack);
    }
    if (!trains)
      return;
    // All ranks take the buckets in one order, so those that share some cannot
    // wait for each other in a circle.
    PipelineOp pipeline = findPipeline(module);
    for (int64_t rank : llvm::seq(pipeline ? pipeline.getNumRanks() : 1)) {
      Builder builder(module);
      builder.setInsertionPointToEnd(module.getBody());
      auto function = FuncOp::create(
          builder, "reduce" + (pipeline ? std::to_string(rank) : ""), nullptr);
      builder.setInsertionPointToEnd(&function.getRegion().emplaceBlock());
      for (auto &[bucket, sum] : sums)
        if (bucket.isTrained(symbols) &&
            (!pipeline || llvm::is_contained(bucket.getHolders(), rank)))
          sum.finish(builder);
    }
  }
};

} // namespace
} // namespace dsx
