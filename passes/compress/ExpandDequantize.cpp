// Decodes a quantized weight in one kernel.

#include "dialect/Builder.h"
#include "passes/Passes.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_EXPANDDEQUANTIZE
#include "passes/Passes.h.inc"

namespace {

/// QLoRA's quantiles of a normal distribution, to the digits that torchao has.
constexpr std::array nf4{-1.0,    -0.6962, -0.5251, -0.3949, -0.2844, -0.1848,
                         -0.0911, 0.0,     0.0796,  0.1609,  0.2461,  0.3379,
                         0.4407,  0.5626,  0.7230,  1.0};

/// The two halves of a run's bytes are two rows, so no lane meets another.
Value decodeNf4(Builder &builder, Value codes, Value scales) {
  Shape runs(shapeOf(scales));
  runs.append({1, 1});
  scales = builder.reshape(scales, runs);
  runs.back() = DequantizeOp::run / 2;
  codes = builder.reshape(codes, runs);
  auto masks = llvm::map_to_vector(llvm::seq(4), [&](int bit) -> Value {
    return LiteralOp::create(
        builder, deriveType(elementOf(codes), {2, 1}, {}),
        builder.getDenseI64ArrayAttr({16 << bit, 1 << bit}));
  });
  auto levels = llvm::map_to_vector(
      nf4, [&](double level) { return builder.scalar(level, scales); });
  for (Value mask : masks) {
    Value isSet = builder.map<EqOp>(builder.map<AndOp>(codes, mask), mask);
    for (size_t index = 0; 2 * index < levels.size(); ++index)
      levels[index] = builder.map<SelectOp>(isSet, levels[2 * index + 1],
                                            levels[2 * index]);
    levels.truncate(levels.size() / 2);
  }
  return builder.map<MulOp>(levels.front(), scales);
}

struct ExpandDequantizePass : impl::ExpandDequantizeBase<ExpandDequantizePass> {
  void runOnOperation() override {
    getOperation().walk([](DequantizeOp op) {
      Builder builder(op);
      Value codes = op.getCodes(), scales = op.getScales();
      Value weights = op.isNf4()
                          ? decodeNf4(builder, codes, scales)
                          : builder.map<MulOp>(
                                builder.cast(codes, elementOf(scales)), scales);
      weights = builder.cast(weights, elementOf(op));
      op.replaceAllUsesWith(builder.reinterpret(
          builder.reshape(weights, shapeOf(op)), op.getType()));
      op.erase();
    });
  }
};

} // namespace
} // namespace dsx
