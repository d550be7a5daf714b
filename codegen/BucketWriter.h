// Writes the ops on buckets, and the collectives that move whole tensors.

#pragma once

#include "codegen/Emitter.h"

namespace dsx {

class BucketWriter : public Emitter {
public:
  using Emitter::Emitter;

  void emit(ReadOp op);
  void emit(StaleOp op);
  void emit(StoreOp op);
  void emit(PackOp op);
  void emit(DeferOp op);
  void emit(AccumulatedOp op);
  void emit(AccumulateLocalOp op);
  void emit(DeferredOp op);
  void emit(AccumulateOp op);
  void emit(AllGatherOp op);
  void emit(ReplicateOp op);
  void emit(ReduceScatterOp op);
  void emit(AllReduceOp op);
  void emit(RefreshOp op);
  void emit(CallBackOp op);
  void emit(WaitOp op);

  /// Once all ops are written, tells their storages which lie off the device.
  void markOffloadedBuckets();

  /// The condition under which a value exists, if not always.
  llvm::DenseMap<mlir::Value, int32_t> conditions;

private:
  int32_t bucketCondition(proto::Condition::Kind kind, llvm::StringRef bucket);
  Strided bindBucket(proto::Binding::Role role, llvm::StringRef bucket,
                     TensorType type);
  BucketOp findBucket(llvm::StringRef name);
  Strided bindWeights(llvm::StringRef name, TensorType type);
  /// The rank's slice in 16 bits, cast first if it is out of date.
  Strided bindNarrowed(mlir::Operation *op, BucketOp bucket);
  /// See dsx-sample-gradients.
  void sample(Strided packed, int32_t bucket);
  void describeAccumulation(AccumulateOp op, proto::Copy &add);
  proto::Collective &startInto(mlir::Operation *op,
                               proto::Collective::Kind kind);

  /// The buckets whose cast has been written.
  llvm::DenseSet<BucketOp> narrowed;
  /// Where a GPU's reduce-scatter leaves what a dsx.accumulate is to add.
  llvm::DenseMap<AccumulateOp, Strided> spares;
};

} // namespace dsx
