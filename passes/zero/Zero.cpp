// ZeRO: each rank keeps one slice of each bucket, and gathers the rest to use
// it.

#include "dialect/Builder.h"
#include "passes/Passes.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_ZERO
#include "passes/Passes.h.inc"

namespace {

TensorType splitType(TensorType whole, MeshAxis axis) {
  return whole.withShape({ceilDiv(whole.getShape()[0], axis.size)})
      .withAxis({axis.name, LayoutKind::Split, 0});
}

void gatherWeights(ReadOp read, MeshAxis axis) {
  Builder builder(read);
  Value slice = ReadOp::create(builder, splitType(read.getType(), axis),
                               read.getTarget());
  auto cast =
      read->hasOneUse() ? dyn_cast<CastOp>(*read->user_begin()) : nullptr;
  Value whole = cast ? cast.getResult() : read.getResult();
  whole.replaceAllUsesWith(builder.collective<AllGatherOp>(
      builder.cast(slice, elementOf(whole)), axis.name, typeOf(whole)));
  if (cast)
    cast.erase();
  read.erase();
}

/// Turns the all-reduce over `axis` that leads to `value` into a
/// reduce-scatter. All-reduces over other axes, which follow it, then carry
/// only the slice.
LogicalResult scatterGradients(Value value, MeshAxis axis) {
  auto wait = value.getDefiningOp<WaitOp>();
  auto reduce = wait ? wait.getToken().getDefiningOp<AllReduceOp>() : nullptr;
  if (!reduce)
    return failure();
  TensorType slice = splitType(wait.getType(), axis);
  auto token = TokenType::get(value.getContext(), slice);
  value.setType(slice);
  if (reduce.getAxisAttr() != axis.name) {
    reduce.getToken().setType(token);
    return scatterGradients(reduce.getInput(), axis);
  }
  Builder builder(reduce);
  reduce->replaceAllUsesWith(
      ReduceScatterOp::create(builder, token, reduce.getInput(), axis.name));
  reduce.erase();
  return success();
}

struct ZeroPass : impl::ZeroBase<ZeroPass> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(partition(getOperation())))
      signalPassFailure();
  }

  LogicalResult partition(ModuleOp module) {
    MeshAttr mesh = getMesh(module);
    if (!mesh.getStateAxis(/*ofExperts=*/false))
      return emitError(module.getLoc(),
                       "ZeRO needs a mesh; run dsx-data-parallel first");
    DenseMap<StringRef, MeshAxis> split;
    for (BucketOp bucket : module.getOps<BucketOp>()) {
      if (bucket.getWhole() || bucket.getSplitAxis() || !bucket.getStateAxis())
        continue;
      MeshAxis axis{bucket.getStateAxis(),
                    mesh.getAxisSize(bucket.getStateAxis())};
      Size elements = bucket.getType().getShape()[0];
      if (Size::apply(Size::Kind::Mod, elements, axis.size) != 0)
        return bucket.emitOpError()
               << "has " << elements.str() << " elements, which " << axis.size
               << " ranks cannot share evenly; use the options that it was "
                  "laid out with";
      bucket.setType(splitType(bucket.getType(), axis));
      bucket.setResident(bucket.getResident() || stage < 3);
      split[bucket.getSymName()] = axis;
    }
    if (stage > 1)
      module->removeAttr(keepsDeferredAttrName);

    for (FuncOp function : module.getOps<FuncOp>()) {
      for (ReadOp read : llvm::to_vector(function.getOps<ReadOp>()))
        if (split.contains(read.getTarget()))
          gatherWeights(read, split[read.getTarget()]);
      for (AccumulateOp accumulate : function.getOps<AccumulateOp>())
        if (split.contains(accumulate.getTarget()) &&
            failed(scatterGradients(accumulate.getValue(),
                                    split[accumulate.getTarget()])))
          return accumulate.emitOpError("has no all-reduce over ")
                 << split[accumulate.getTarget()].name;
    }
    return success();
  }
};

} // namespace
} // namespace dsx
