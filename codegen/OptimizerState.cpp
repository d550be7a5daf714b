// Muon is taken to have the matrices but for embeddings and the output layer,
// and AdamW the rest, as its authors advise.

#include "codegen/OptimizerState.h"

#include "runtime/program/MemoryUsage.h"
#include "runtime/program/Sizes.h"

using namespace mlir;

namespace dsx {
namespace {

/// The types of the tables. An output layer has that of the largest.
DenseSet<Type> listVocabularies(ModuleOp module, SymbolTable &symbols) {
  DenseSet<Type> types;
  module.walk([&](EmbeddingOp lookup) {
    Operation *op = lookup.getTable().getDefiningOp();
    while (isa<CastOp, ReshapeOp, SliceOp, ReinterpretOp>(op))
      op = op->getOperand(0).getDefiningOp();
    if (auto unpack = dyn_cast<UnpackOp>(op))
      types.insert(symbols.lookup<ParameterOp>(unpack.getTarget()).getType());
  });
  return types;
}

class Estimate {
public:
  Estimate(ModuleOp module, SymbolTable &symbols, StringRef optimizer)
      : optimizer(optimizer), vocabularies(listVocabularies(module, symbols)) {}

  /// The state of the parameter's piece, which `shards` ranks share.
  int64_t add(ParameterOp parameter, int64_t shards) {
    TensorType type = parameter.getType();
    int64_t elements = parameter.getOwnType().getMostElements();
    int64_t bytes = multiplySizes(elements, type.getElementBytes());
    constexpr int64_t block = 256, scaleBytes = 4;
    if (optimizer == "adamw_8bit")
      return 2 *
             (elements + llvm::divideCeilSigned(elements, block) * scaleBytes);
    if (optimizer == "sgd")
      return bytes;
    if (type.getRank() < 2)
      return optimizer == "muon" ? 2 * bytes : bytes;
    int64_t rows = type.getShape().end()[-2].getConstant().value_or(1);
    int64_t columns = type.getShape().back().getConstant().value_or(1);
    int64_t all = type.getMostElements();
    int64_t count = all / std::max<int64_t>(rows * columns, 1);
    if (optimizer == "adafactor") {
      largest = std::max(largest, all);
      // Each rank has all of these.
      return multiplySizes(count * (rows + columns) * type.getElementBytes(),
                           shards);
    }
    if (type.getRank() > 3 || vocabularies.contains(type))
      return 2 * bytes;
    constexpr int64_t steps = 5;
    flops +=
        static_cast<double>(count) * countIterationFlops(rows, columns, steps);
    iterated = addSizes(iterated, all);
    largest = std::max(largest, rows * columns);
    return bytes;
  }

  void finish(int64_t ranks, proto::Interface::Extras &extras) const {
    // The copies of a matrix in f32, and of a round in bf16, that were seen.
    constexpr int64_t wholeCopies = 2, roundCopies = 7;
    if (optimizer == "adafactor")
      return extras.set_scratch(multiplySizes(largest, 4 * wholeCopies));
    int64_t own = iterated / ranks;
    extras.set_arena(multiplySizes(
        std::max(largest, own / countIterationRounds(own)), 2 * roundCopies));
    extras.set_flops(flops / static_cast<double>(ranks));
    extras.set_traffic(4 * static_cast<double>(own));
  }

private:
  StringRef optimizer;
  DenseSet<Type> vocabularies;
  /// Of the matrices that have to be whole, in elements.
  int64_t largest = 0, iterated = 0;
  double flops = 0;
};

} // namespace

void estimateOptimizer(ModuleOp module, SymbolTable &symbols,
                       proto::Interface &interface) {
  // It records only what is not at its default.
  auto options = module->getAttrOfType<DictionaryAttr>(optionsAttrName);
  if (options && options.contains("reference_model"))
    interface.mutable_extras()->set_reference_model(true);
  auto optimizer = options ? options.getAs<StringAttr>("optimizer") : nullptr;
  if (!optimizer)
    return;
  Estimate estimate(module, symbols, optimizer);
  for (proto::Bucket &bucket : *interface.mutable_buckets()) {
    int64_t bytes = 0;
    for (const proto::Bucket::Member &member : bucket.members())
      if (bucket.trained())
        bytes = addSizes(
            bytes, estimate.add(symbols.lookup<ParameterOp>(member.name()),
                                bucket.has_axis()
                                    ? interface.mesh(bucket.axis()).ranks()
                                    : 1));
    bucket.set_optimizer_bytes(bytes);
  }
  MeshAttr mesh = getMesh(module);
  StringAttr world = mesh.getWorldAxis();
  estimate.finish(world ? mesh.getAxisSize(world) : 1,
                  *interface.mutable_extras());
}

} // namespace dsx
