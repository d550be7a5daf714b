// Chooses the buckets, then reads weights from them and packs gradients into
// them.

#include "dialect/Builder.h"
#include "options/Checks.h"
#include "passes/Passes.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/Support/MathExtras.h"

#include <numeric>

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_BUCKETSTATE
#include "passes/Passes.h.inc"

namespace {

/// In elements. Members and slices start on a cache line, or a vector's width.
constexpr int64_t alignment = 16;

int64_t countElements(ParameterOp parameter) {
  return parameter.getOwnType().getMostElements();
}

int64_t roundUp(int64_t value, int64_t multiple) {
  return llvm::divideCeilSigned(value, multiple) * multiple;
}

/// The parameters in the order of first use, and then the unused ones.
SmallVector<ParameterOp> sortByUse(ModuleOp module) {
  SymbolTable symbols(module);
  llvm::SetVector<ParameterOp> order;
  module.walk([&](Operation *op) {
    for (Value operand : op->getOperands())
      if (auto weight = operand.getDefiningOp<WeightOp>())
        order.insert(symbols.lookup<ParameterOp>(weight.getTarget()));
  });
  order.insert_range(module.getOps<ParameterOp>());
  return SmallVector<ParameterOp>(order.getArrayRef());
}

/// The smallest parameters, such as norms and biases. They are needed all
/// through the step, and copies of them cost little.
DenseSet<ParameterOp> chooseWhole(SmallVector<ParameterOp> parameters) {
  constexpr int64_t largest = 1 << 16;
  int64_t room = 0;
  for (ParameterOp parameter : parameters)
    room += countElements(parameter);
  room /= 100;
  llvm::sort(parameters, [](ParameterOp lhs, ParameterOp rhs) {
    return std::pair(countElements(lhs), lhs.getSymName()) <
           std::pair(countElements(rhs), rhs.getSymName());
  });
  DenseSet<ParameterOp> whole;
  for (ParameterOp parameter : parameters) {
    room -= roundUp(countElements(parameter), alignment);
    if (room < 0 || countElements(parameter) > largest) {
      // Units that are alike get buckets that are, and so can share a program.
      for (ParameterOp other : parameters)
        if (other.getUnit() && countElements(other) == countElements(parameter))
          whole.erase(other);
      break;
    }
    whole.insert(parameter);
  }
  return whole;
}

/// Large enough to amortise a collective's latency, and a small enough part of
/// the model that the few live at once take little memory.
int64_t chooseBucketBytes(ArrayRef<ParameterOp> parameters, int64_t linkBytes,
                          int64_t shards) {
  constexpr int64_t least = 2 << 20, parts = kFewestBuckets;
  int64_t most = findMostBucketBytes(shards);
  // Latency is then under 1% of a bucket's time, even if it is compressed by
  // half.
  constexpr int64_t latencies = 256;
  int64_t largest =
      linkBytes ? std::clamp(std::min(linkBytes, most) * latencies, least, most)
                : most;
  int64_t bytes = 0;
  for (ParameterOp parameter : parameters)
    bytes += countElements(parameter) * parameter.getType().getElementBytes();
  return std::min(largest, bytes / parts);
}

struct Draft {
  TensorType like;
  DenseI64ArrayAttr stages;
  bool whole;
  SmallVector<Attribute> members;
  SmallVector<int64_t> offsets;
  SmallVector<Attribute> splits;
  int64_t elements = 0;
};

void declareBuckets(ModuleOp module, const BucketStateOptions &options) {
  int64_t bucketBytes = options.bucketBytes,
          shards = std::max<int64_t>(options.shards, 1);
  SmallVector<ParameterOp> parameters = sortByUse(module);
  if (parameters.empty())
    return;
  if (!bucketBytes)
    bucketBytes = chooseBucketBytes(parameters, options.linkBytes, shards);
  DenseSet<ParameterOp> small;
  if (shards > 1)
    small = chooseWhole(parameters);

  std::vector<Draft> drafts;
  // The draft that is being filled for each element type, frozen, whole, set of
  // stages, unit and set of split axes.
  DenseMap<std::tuple<Type, int, int, Attribute, Attribute>, size_t> filling;
  for (ParameterOp parameter : parameters) {
    TensorType type = parameter.getType();
    bool whole = small.contains(parameter);
    int64_t elements = roundUp(countElements(parameter), alignment);
    auto [current, first] = filling.try_emplace(
        {parameter.getOwnType().withShape({}), parameter.getFrozen(), whole,
         parameter.getStagesAttr(), parameter.getUnitAttr()});
    if (first || drafts[current->second].elements + elements >
                     bucketBytes / type.getElementBytes()) {
      current->second = drafts.size();
      drafts.push_back({type, parameter.getStagesAttr(), whole, {}, {}, {}});
    }
    Draft &draft = drafts[current->second];
    draft.members.push_back(FlatSymbolRefAttr::get(parameter));
    if (ArrayAttr splits = parameter.getSplitsAttr())
      draft.splits.push_back(splits);
    draft.offsets.push_back(draft.elements);
    draft.elements += elements;
  }

  Builder builder(parameters.front());
  builder.setInsertionPointAfter(
      llvm::to_vector(module.getOps<ParameterOp>()).back());
  builder.setLoc(builder.getUnknownLoc());
  SymbolTable symbols(module);
  for (auto [number, draft] : llvm::enumerate(drafts)) {
    int64_t elements =
        roundUp(draft.elements, alignment * (draft.whole ? 1 : shards));
    // A codec then needs no padding, which would be a copy.
    if (options.granule > 0 && options.granule <= elements / 64)
      elements =
          roundUp(elements, std::lcm(options.granule, alignment * shards));
    // The symbol table renames a bucket that a parameter's name clashes with.
    symbols.insert(BucketOp::create(
        builder, "bucket" + std::to_string(number),
        draft.like.withShape({elements}), builder.getArrayAttr(draft.members),
        draft.offsets, draft.whole, /*resident=*/false, /*fixed=*/false,
        /*turns=*/nullptr, draft.stages,
        /*accumulated=*/draft.stages != nullptr,
        draft.splits.empty() ? nullptr : builder.getArrayAttr(draft.splits)));
  }
}

struct Place {
  BucketOp bucket;
  int64_t offset;
};
using Places = DenseMap<Attribute, Place>;

/// Reads each bucket, and unpacks each weight, just before its first use.
void unpackWeights(FuncOp function, const Places &places) {
  DenseMap<Operation *, Value> reads;
  for (Operation &op : *function.getBody()) {
    for (OpOperand &operand : op.getOpOperands()) {
      auto weight = operand.get().getDefiningOp<WeightOp>();
      if (!weight)
        continue;
      auto [bucket, offset] = places.at(weight.getTargetAttr());
      Builder builder(&op);
      Value &read = reads[bucket];
      if (!read)
        read = builder.cast(
            ReadOp::create(builder, bucket.getType(), bucket.getSymName()),
            elementOf(weight));
      weight.replaceAllUsesWith(UnpackOp::create(builder, weight.getType(),
                                                 weight.getTarget(), read,
                                                 offset)
                                    .getResult());
    }
  }
  for (WeightOp weight : llvm::to_vector(function.getOps<WeightOp>()))
    weight.erase();
}

/// Packs each bucket as soon as the last of its gradients is computed.
void packGradients(FuncOp function, const Places &places) {
  llvm::MapVector<BucketOp, SmallVector<GradientOp>> byBucket;
  for (GradientOp gradient : function.getOps<GradientOp>())
    byBucket[places.at(gradient.getTargetAttr()).bucket].push_back(gradient);
  for (auto &[bucket, gradients] : byBucket) {
    llvm::sort(gradients, [&](GradientOp lhs, GradientOp rhs) {
      return places.at(lhs.getTargetAttr()).offset <
             places.at(rhs.getTargetAttr()).offset;
    });
    Operation *last = &*findBackward(function);
    SmallVector<Value> values;
    SmallVector<Attribute> members;
    for (GradientOp gradient : gradients) {
      values.push_back(gradient.getValue());
      members.push_back(gradient.getTargetAttr());
      if (last->isBeforeInBlock(values.back().getDefiningOp()))
        last = values.back().getDefiningOp();
      gradient.erase();
    }
    Builder builder(last);
    builder.setInsertionPointAfter(last);
    Value packed =
        PackOp::create(builder, bucket.getType(), bucket.getSymName(), values,
                       builder.getArrayAttr(members));
    AccumulateOp::create(builder, bucket.getSymName(), packed, APFloat(1.0));
  }
}

struct BucketStatePass : impl::BucketStateBase<BucketStatePass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (module.getOps<BucketOp>().empty())
      declareBuckets(module, {bucketBytes, shards, linkBytes, granule});
    Places places;
    for (BucketOp bucket : module.getOps<BucketOp>()) {
      for (auto [member, offset] :
           llvm::zip(bucket.getMembers(), bucket.getOffsets())) {
        if (!places.try_emplace(member, Place{bucket, offset}).second) {
          bucket.emitOpError() << "holds " << member << ", as another does";
          return signalPassFailure();
        }
      }
    }
    for (ParameterOp parameter : module.getOps<ParameterOp>()) {
      if (!places.contains(FlatSymbolRefAttr::get(parameter))) {
        parameter.emitOpError("is in none of the module's buckets");
        return signalPassFailure();
      }
    }
    for (FuncOp function : module.getOps<FuncOp>()) {
      unpackWeights(function, places);
      packGradients(function, places);
    }
  }
};

} // namespace
} // namespace dsx
