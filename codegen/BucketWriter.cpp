// Binds the caller's weights and gradients, under the conditions of a call.

#include "codegen/BucketWriter.h"

using namespace mlir;

namespace dsx {

using proto::Binding;
using proto::Condition;

int32_t BucketWriter::bucketCondition(Condition::Kind kind, StringRef bucket) {
  return out.getCondition(kind, parts.bucketNumbers.at(bucket));
}

Strided BucketWriter::bindBucket(Binding::Role role, StringRef bucket,
                                 TensorType type) {
  return placement.bind(role, parts.bucketNumbers.at(bucket), type);
}

BucketOp BucketWriter::findBucket(StringRef name) {
  return parts.symbols.lookup<BucketOp>(name);
}

Strided BucketWriter::bindWeights(StringRef name, TensorType type) {
  BucketOp bucket = findBucket(name);
  bool isCopy = bucket.hasCopy() && type != bucket.getType();
  return bindBucket(isCopy ? Binding::WEIGHT_COPY : Binding::WEIGHTS, name,
                    type);
}

void BucketWriter::markOffloadedBuckets() {
  for (Storage &storage : placement.storages) {
    if (storage.role != Binding::WEIGHTS &&
        storage.role != Binding::WEIGHT_COPY &&
        storage.role != Binding::GRADIENTS)
      continue;
    auto number = static_cast<int32_t>(storage.index);
    const proto::Bucket &bucket = parts.interface.buckets(number);
    storage.offloaded = llvm::is_contained(bucket.offloaded(), storage.role);
    if (storage.offloaded && storage.role == Binding::GRADIENTS &&
        !bucket.accumulated())
      storage.filledWhen = out.getCondition(Condition::HAS_GRADIENTS, number);
  }
}

Strided BucketWriter::bindNarrowed(Operation *op, BucketOp bucket) {
  StringRef name = bucket.getSymName();
  Strided slice =
      bindBucket(Binding::NARROWED, name, getComputeType(op, bucket.getType()));
  if (narrowed.insert(bucket).second) {
    proto::Instruction &cast =
        out.add(bindWeights(name, bucket.getType()), slice);
    cast.set_when(bucketCondition(Condition::UNCAST, name));
    cast.mutable_copy();
  }
  return slice;
}

void BucketWriter::emit(ReadOp op) {
  BucketOp bucket = findBucket(op.getTarget());
  bool isNarrowed = op.getType() != bucket.getType() &&
                    shapeOf(op) == bucket.getType().getShape();
  views[op] = isNarrowed ? bindNarrowed(op, bucket)
                         : bindWeights(op.getTarget(), op.getType());
}

void BucketWriter::emit(StaleOp op) {
  views[op] = bindWeights(op.getTarget(), op.getType());
  conditions[op] = bucketCondition(Condition::STALE, op.getTarget());
}

void BucketWriter::emit(StoreOp op) {
  Strided whole = views[op] = bindWeights(op.getTarget(), op.getType());
  copy(viewOf(op.getValue()), whole);
  conditions.erase(op);
}

void BucketWriter::emit(PackOp op) {
  Strided whole = place(op);
  // In elements: the end of what has been written.
  Size end = 0;
  std::optional<int32_t> adds;
  if (placement.accumulatesInPlace(op))
    adds = bucketCondition(Condition::HAS_GRADIENTS, op.getTarget());
  auto clearUpTo = [&](Size start) {
    if (start != end)
      clear(whole.slice(0, end, start - end), adds);
  };
  auto bucket = findBucket(op.getTarget());
  for (auto [input, member, slot] : llvm::zip(
           op.getInputs(), op.getMembers().getAsRange<FlatSymbolRefAttr>(),
           placement.getSlots(op))) {
    Size start = bucket.findOffset(member).value_or(0);
    clearUpTo(start);
    copy(viewOf(input), slot, adds);
    end = start + product(slot.sizes);
    function.add_gradients(member.getValue().str());
  }
  clearUpTo(whole.sizes[0]);
  if (op->getParentOfType<ModuleOp>()->hasAttr(samplesAttrName) &&
      isa<FloatType>(whole.element))
    sample(whole, parts.bucketNumbers.at(op.getTarget()));
}

void BucketWriter::sample(Strided packed, int32_t bucket) {
  constexpr int64_t most = 256;
  int64_t elements = packed.sizes[0].getConstant().value_or(0);
  int64_t count = std::min(elements, most);
  if (count < 2)
    return;
  // An odd stride meets many columns of a matrix.
  packed.sizes = {count};
  packed.strides = {(elements / count - 1) | 1};
  TensorType row = packed.getType().withElementType(
      Float32Type::get(packed.element.getContext()));
  Strided all =
      placement.bind(Binding::SAMPLES, 0,
                     row.withShape({parts.interface.buckets_size(), most}));
  copy(packed, all.member(bucket * most, row));
}

void BucketWriter::emit(DeferOp op) {
  Strided sum = place(op);
  copy(viewOf(op.getInput()), sum);
  Strided kept = bindBucket(Binding::DEFERRED, op.getTarget(), op.getType());
  int32_t hasKept = bucketCondition(Condition::HAS_DEFERRED, op.getTarget());
  proto::Instruction &add = out.add(kept, sum);
  add.set_when(hasKept);
  add.mutable_copy()->set_add_when(hasKept);
  proto::Instruction &keep = out.add(sum, kept);
  keep.set_when(out.getCondition(Condition::DEFERRING));
  keep.mutable_copy();
  conditions[op] = out.getCondition(Condition::REDUCING);
}

void BucketWriter::emit(AccumulatedOp op) {
  views[op] = placement.bindAccumulated(op);
}

void BucketWriter::emit(AccumulateLocalOp op) {
  copy(viewOf(op.getValue()), placement.bindAccumulated(op));
  function.add_gradients(op.getTarget().str());
}

void BucketWriter::emit(DeferredOp op) {
  views[op] = bindBucket(Binding::DEFERRED, op.getTarget(), op.getType());
  bool isEarly = op->getParentOfType<FuncOp>().getKind() != "reduce";
  conditions[op] = bucketCondition(
      isEarly ? Condition::FINISHING : Condition::HAS_DEFERRED, op.getTarget());
}

void BucketWriter::emit(AccumulateOp op) {
  Strided gradients =
      bindBucket(Binding::GRADIENTS, op.getTarget(), op.getValue().getType());
  if (auto spare = spares.find(op); spare != spares.end()) {
    proto::Copy &add = *out.add(spare->second, gradients).mutable_copy();
    add.set_add_when(bucketCondition(Condition::HAS_GRADIENTS, op.getTarget()));
    add.set_only_adds(true);
  } else if (viewOf(op.getValue()) != gradients) {
    describeAccumulation(
        op, *out.add(viewOf(op.getValue()), gradients).mutable_copy());
  }
}

void BucketWriter::describeAccumulation(AccumulateOp op, proto::Copy &add) {
  add.set_scale(op.getScale().convertToDouble());
  add.set_add_when(bucketCondition(Condition::HAS_GRADIENTS, op.getTarget()));
}

proto::Collective &BucketWriter::startInto(Operation *op,
                                           proto::Collective::Kind kind) {
  Strided output = place(op->getResult(0));
  return start(op, kind, dense(op->getOperand(0)), output);
}

void BucketWriter::emit(AllGatherOp op) {
  startInto(op, proto::Collective::ALL_GATHER);
}
void BucketWriter::emit(ReplicateOp op) {
  startInto(op, proto::Collective::BROADCAST);
}
void BucketWriter::emit(ReduceScatterOp op) {
  SmallVector<Strided, 2> outputs{place(op)};
  AccumulateOp accumulate = placement.findAccumulation(op);
  if (accumulate && !placement.isOnHost())
    outputs.push_back(spares[accumulate] = placement.allocate(payloadOf(op)));
  proto::Collective &action = start(op, proto::Collective::REDUCE_SCATTER,
                                    dense(op.getInput()), outputs);
  if (accumulate)
    describeAccumulation(accumulate, *action.mutable_store());
}

void BucketWriter::emit(AllReduceOp op) {
  startInto(op, proto::Collective::ALL_REDUCE);
}

void BucketWriter::emit(RefreshOp op) {
  views[op] = bindWeights(op.getTarget(), payloadOf(op));
  int32_t stale = bucketCondition(Condition::STALE, op.getTarget());
  out.setOrigin(op.getLoc(), stale);
  BucketOp bucket = findBucket(op.getTarget());
  TensorType stored = bucket.getType(), sent = getComputeType(op, stored);
  SmallVector<Strided, 1> slice;
  if (bucket.getNarrowed())
    bindNarrowed(op, bucket);
  else if (sent != stored)
    copy(bindWeights(op.getTarget(), stored),
         slice.emplace_back(placement.allocate(sent)));
  start(op, proto::Collective::ALL_GATHER, slice, viewOf(op));
}

void BucketWriter::emit(CallBackOp op) {
  place(op);
  out.add(viewOf(op.getInput()), {})
      .mutable_call_back()
      ->set_index(parts.bucketNumbers.at(op.getTarget()));
}

void BucketWriter::emit(WaitOp op) {
  Strided result = viewOf(op.getToken());
  views[op] = result;
  if (auto callBack = op.getToken().getDefiningOp<CallBackOp>())
    out.add({}, result)
        .mutable_call_back()
        ->set_index(parts.bucketNumbers.at(callBack.getTarget()));
  else
    wait(op);
}

} // namespace dsx
