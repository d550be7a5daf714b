// Puts a dsx.dequantize of a quantized weight's parts in the place of each read
// of it.

#include "dialect/Builder.h"
#include "passes/Passes.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_DEQUANTIZEWEIGHTS
#include "passes/Passes.h.inc"

namespace {

/// NF4's weights for each scale, and its scales for each factor.
constexpr int64_t block = 64, group = 256;

/// The parameters that hold a quantized one.
class Parts {
public:
  Parts(ParameterOp whole, SymbolTable &symbols)
      : whole(whole), symbols(symbols), isNf4(whole.getCodec() == "nf4"),
        shape(whole.getType().getShape()),
        elements(product(shape.take_back(2))),
        groups(ceilDiv(elements, block * group)) {}

  LogicalResult check() {
    mlir::Builder types(whole);
    if (!isNf4)
      return success(
          has(codesSuffix, shape, types.getI8Type()) &&
          has(scalesSuffix, stack({shape.end()[-2], 1}), types.getF64Type()));
    if (!divideExactly(elements, block))
      return whole.emitOpError("needs matrices of whole blocks of ") << block;
    return success(has(codesSuffix, cut(DequantizeOp::run, 2),
                       types.getIntegerType(8, /*isSigned=*/false)) &&
                   has(scalesSuffix, cut(block, block), types.getI8Type()) &&
                   has(factorsSuffix, stack({groups + 1}), types.getF64Type()));
  }

  Value decode(Builder &builder) {
    Value codes = read(builder, codesSuffix);
    Value scales =
        isNf4 ? decodeScales(builder)
              : builder.cast(read(builder, scalesSuffix), builder.getF32Type());
    TensorType type = whole.getType();
    return builder.reshape(
        DequantizeOp::create(
            builder, isNf4 ? type.withShape(cut(DequantizeOp::run, 1)) : type,
            codes, scales),
        shape);
  }

private:
  /// With `last` in the place of a matrix's dimensions.
  Shape stack(ArrayRef<Size> last) const {
    Shape result(shape.drop_back(2));
    llvm::append_range(result, last);
    return result;
  }

  /// That of one number for `each` weights. It keeps the rows if those consist
  /// of whole `units`.
  Shape cut(int64_t unit, int64_t each) const {
    if (divideExactly(shape.back(), unit))
      return stack({shape.end()[-2], ceilDiv(shape.back(), each)});
    return stack({ceilDiv(elements, each)});
  }

  ParameterOp find(StringRef suffix) {
    return symbols.lookup<ParameterOp>((whole.getSymName() + suffix).str());
  }

  bool has(StringRef suffix, ArrayRef<Size> sizes, Type element) {
    TensorType type = whole.getType().withShape(sizes).withElementType(element);
    if (ParameterOp part = find(suffix);
        part && part.getType() == type && part.getFrozen() && !part.getCodec())
      return true;
    whole.emitOpError() << "needs the frozen parameter `" << whole.getSymName()
                        << suffix << "` of " << describe(type);
    return false;
  }

  Value read(Builder &builder, StringRef suffix) {
    ParameterOp part = find(suffix);
    return WeightOp::create(builder, part.getType(), part.getSymName());
  }

  /// Each element `times` in a row.
  static Value repeat(Builder &builder, Value tensor, int64_t times) {
    Shape sizes(shapeOf(tensor)), flat = sizes;
    flat.back() = flat.back() * times;
    sizes.push_back(1);
    tensor = builder.reshape(tensor, sizes);
    sizes.back() = times;
    return builder.reshape(builder.broadcast(tensor, sizes), flat);
  }

  /// One for each run of the codes.
  Value decodeScales(Builder &builder) {
    Type real = builder.getF32Type();
    Shape blocks = cut(block, block), one(blocks.size(), 1);
    llvm::copy(shape.drop_back(2), one.begin());
    Value factors = builder.cast(read(builder, factorsSuffix), real);
    int64_t last = typeOf(factors).getRank() - 1;
    Value mean = builder.reshape(builder.slice(factors, last, groups, 1), one);
    factors = repeat(builder, builder.slice(factors, last, 0, groups), group);
    factors = builder.reshape(
        builder.slice(factors, last, 0, ceilDiv(elements, block)), blocks);
    Value scales = builder.cast(read(builder, scalesSuffix), real);
    scales = builder.map<AddOp>(builder.map<DivOp>(scales, factors), mean);
    return builder.reshape(repeat(builder, scales, block / DequantizeOp::run),
                           cut(DequantizeOp::run, DequantizeOp::run));
  }

  ParameterOp whole;
  SymbolTable &symbols;
  bool isNf4;
  ArrayRef<Size> shape;
  Size elements, groups;
};

struct DequantizeWeightsPass
    : impl::DequantizeWeightsBase<DequantizeWeightsPass> {
  void runOnOperation() override {
    if (failed(rewrite(getOperation())))
      signalPassFailure();
  }

  static LogicalResult rewrite(ModuleOp module) {
    SymbolTable symbols(module);
    auto quantized = llvm::filter_to_vector(
        module.getOps<ParameterOp>(),
        [](ParameterOp each) { return each.getCodec().has_value(); });
    for (ParameterOp parameter : quantized)
      if (failed(Parts(parameter, symbols).check()))
        return failure();
    for (FuncOp function : module.getOps<FuncOp>())
      for (WeightOp weight : llvm::to_vector(function.getOps<WeightOp>()))
        if (auto parameter = symbols.lookup<ParameterOp>(weight.getTarget());
            parameter.getCodec())
          replace(weight, Parts(parameter, symbols));
    for (ParameterOp parameter : quantized)
      symbols.erase(parameter);
    return success();
  }

  /// At the first use, which decides when the parts are gathered.
  static void replace(WeightOp weight, Parts parts) {
    if (!weight->use_empty()) {
      Builder builder(*llvm::min_element(weight->getUsers(),
                                         [](Operation *lhs, Operation *rhs) {
                                           return lhs->isBeforeInBlock(rhs);
                                         }));
      weight.replaceAllUsesWith(parts.decode(builder));
    }
    weight.erase();
  }
};

} // namespace
} // namespace dsx
