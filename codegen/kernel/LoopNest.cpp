// Collapses a fusion's domain to as few loops as its strides allow.

#include "codegen/kernel/LoopNest.h"

using namespace mlir;

namespace dsx {
namespace {

/// The strides of everything that a fusion indexes, by its own dimensions.
DenseMap<Value, Shape> collectStrides(FusionOp fusion, ArrayRef<Strided> inputs,
                                      ArrayRef<Strided> outputs) {
  DenseMap<Value, Shape> strides;
  for (auto [argument, view] :
       llvm::zip(fusion.getBody()->getArguments(), inputs))
    strides[argument] = view.strides;
  for (auto [result, view] : llvm::zip(fusion.getResults(), outputs))
    strides[result] = view.strides;
  for (RandomOp random : fusion.getOps<RandomOp>())
    strides[random] = denseStrides(shapeOf(random));
  for (IotaOp iota : fusion.getOps<IotaOp>()) {
    Shape &steps = strides[iota] = Shape(shapeOf(iota).size(), 0);
    steps[iota.getDim()] = shapeOf(iota)[iota.getDim()] == 1 ? 0 : 1;
  }
  return strides;
}

} // namespace

LoopNest::LoopNest(FusionOp fusion, ArrayRef<Strided> inputs,
                   ArrayRef<Strided> outputs) {
  Domain domain = getDomain(fusion);
  DenseMap<Value, Shape> byDim = collectStrides(fusion, inputs, outputs);
  for (auto &[value, steps] : byDim)
    steps.insert(steps.begin(), domain.shape.size() - steps.size(), 0);

  for (auto [dim, size] : llvm::enumerate(domain.shape)) {
    if (size == 1)
      continue;
    bool reduced =
        llvm::is_contained(domain.reduced, static_cast<int64_t>(dim));
    bool merges = !loops.empty() && loops.back().reduced == reduced;
    for (auto &[value, steps] : byDim)
      merges = merges && strides[value].back() == steps[dim] * size;
    if (merges)
      loops.back().size = loops.back().size * size;
    else
      loops.push_back({size, reduced});
    for (auto &[value, steps] : byDim) {
      strides[value].resize(loops.size());
      strides[value].back() = steps[dim];
    }
  }
  if (!loops.empty())
    return;
  loops.push_back({1, false});
  for (auto &[value, steps] : byDim)
    strides[value] = {0};
}

bool LoopNest::reduces() const {
  return llvm::any_of(loops, [](const Loop &loop) { return loop.reduced; });
}

SmallVector<size_t> LoopNest::getSwept() const {
  if (!reduces())
    return {loops.size() - 1};
  return llvm::filter_to_vector(llvm::seq(loops.size()), [&](size_t index) {
    return loops[index].reduced;
  });
}

} // namespace dsx
