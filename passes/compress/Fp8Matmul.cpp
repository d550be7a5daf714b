// Gives the three matmuls of each linear layer operands in fp8.

#include "passes/Passes.h"
#include "passes/Remarks.h"
#include "passes/analysis/GradientFlow.h"
#include "passes/compress/Codec.h"

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_FP8MATMUL
#include "passes/Passes.h.inc"

namespace {

/// What cuBLASLt asks of the inner size and of the result's width.
constexpr int64_t tile = 16;

bool isWeight(Value value) {
  Operation *op = value.getDefiningOp();
  if (isa<UnpackOp>(op))
    return true;
  return (op->hasTrait<trait::View>() || op->hasTrait<trait::Collective>() ||
          isa<CastOp, WaitOp>(op)) &&
         op->getNumOperands() > 0 && isWeight(op->getOperand(0));
}

/// Whether `value` is a term of a weight's gradient.
bool isWeightGradient(Value value) {
  return llvm::any_of(value.getUses(), [](OpOperand &use) {
    Operation *op = use.getOwner();
    if (isa<PackOp, AccumulateLocalOp>(op))
      return true;
    // Under fp16 a scalar takes the loss scale out.
    bool scales = isa<MulOp, DivOp>(op) && shapeOf(op->getOperand(1)).empty();
    bool adds =
        isa<MatmulOp, EmbeddingGradOp>(op) && use.getOperandNumber() == 2;
    return (scales || adds || op->hasTrait<trait::View>() ||
            isa<CastOp, AddOp, ConcatOp>(op)) &&
           isWeightGradient(op->getResult(0));
  });
}

/// The two sizes of the layer's weight, if `op` is a linear layer's matmul.
std::optional<Shape> findFeatures(MatmulOp op) {
  if (op.getType().getRank() != 2)
    return std::nullopt;
  for (Value operand : {op.getRhs(), op.getLhs()})
    if (isWeight(operand))
      return Shape(shapeOf(operand));
  if (isWeightGradient(op))
    return Shape(shapeOf(op));
  return std::nullopt;
}

struct Operand {
  Value codes, scale;
};

/// Beneath any transpose, so that the matmuls of a tensor share its codes.
Operand quantize(Builder &builder, Value matrix, bool isGradient) {
  if (auto transpose = matrix.getDefiningOp<TransposeOp>()) {
    auto [codes, scale] = quantize(builder, transpose.getInput(), isGradient);
    return {builder.transpose(codes, transpose.getPermutation()), scale};
  }
  MLIRContext *context = builder.getContext();
  Type fp8 = isGradient ? Type(Float8E5M2Type::get(context))
                        : Float8E4M3FNType::get(context);
  // Before it is widened, or its two kernels would pass an f32 copy along.
  Value scale = findScale(builder, matrix, {0, 1}, getLargest(fp8));
  matrix = builder.cast(matrix, builder.getF32Type());
  return {builder.cast(unscale(builder, matrix, scale), fp8),
          builder.reshape(scale, {})};
}

/// `matrix` with both sizes in whole tiles. It lies row by row in memory, since
/// an elementwise op or a concatenation makes it.
Value layOut(Builder &builder, Value matrix) {
  if (auto transpose = matrix.getDefiningOp<TransposeOp>();
      transpose && transpose.getInput().getDefiningOp<TransposeOp>())
    matrix = transpose.getInput().getDefiningOp<TransposeOp>().getInput();
  if (matrix.getDefiningOp<TransposeOp>())
    matrix = builder.cast(builder.cast(matrix, builder.getF32Type()),
                          elementOf(matrix));
  for (int64_t dim : {0, 1})
    matrix =
        builder.pad(matrix, dim, 0, ceilDiv(shapeOf(matrix)[dim], tile) * tile);
  return matrix;
}

Value multiply(Builder &builder, Operand lhs, Operand rhs, TensorType type,
               bool native) {
  TensorType wide = type.withElementType(builder.getF32Type());
  if (!native) {
    Value matmul = MatmulOp::create(
        builder, wide, builder.cast(lhs.codes, wide.getElementType()),
        builder.cast(rhs.codes, wide.getElementType()), Value());
    matmul = MulOp::create(builder, wide, matmul,
                           builder.map<MulOp>(lhs.scale, rhs.scale));
    return builder.cast(matmul, type.getElementType());
  }
  MLIRContext *context = builder.getContext();
  Value rows = layOut(builder, lhs.codes),
        columns = layOut(builder, builder.transpose(rhs.codes, {1, 0}));
  SmallVector<Attribute> arguments =
      llvm::map_to_vector(llvm::seq(4U), [&](unsigned index) -> Attribute {
        return OperandAttr::get(context, index);
      });
  arguments.append({builder.getUnitAttr(), builder.getUnitAttr(),
                    TypeAttr::get(type.getElementType()),
                    builder.getBoolAttr(false)});
  Value matmul =
      AtenOp::create(
          builder,
          TypeRange{type.withShape({shapeOf(rows)[0], shapeOf(columns)[0]})},
          {rows, builder.transpose(columns, {1, 0}), lhs.scale, rhs.scale},
          "aten::_scaled_mm", builder.getArrayAttr(arguments),
          /*writes=*/nullptr, /*picks=*/nullptr)
          .getResult(0);
  for (int64_t dim : {0, 1})
    matmul = builder.slice(matmul, dim, 0, type.getShape()[dim]);
  return matmul;
}

struct Fp8MatmulPass : impl::Fp8MatmulBase<Fp8MatmulPass> {
  using Base::Base;

  void runOnOperation() override {
    SmallVector<Location> unfit;
    Contents contents(getOperation());
    SmallVector<std::tuple<MatmulOp, bool, bool>> chosen;
    getOperation().walk([&](Operation *any) {
      if (isa<GroupedMatmulOp>(any))
        unfit.push_back(any->getLoc());
      auto op = dyn_cast<MatmulOp>(any);
      std::optional<Shape> features = op ? findFeatures(op) : std::nullopt;
      if (!features)
        return;
      auto fits = [](Size size) {
        return size != 0 && size.getConstant().value_or(1) % tile == 0;
      };
      bool left = contents.of(op.getLhs()) == Content::Gradient;
      // No kernel takes two operands in e5m2.
      bool right = !left && contents.of(op.getRhs()) == Content::Gradient;
      if (llvm::all_of(*features, fits) &&
          !op.getType().getElementType().isF64())
        chosen.emplace_back(op, left, right);
      else
        unfit.push_back(op.getLoc());
    });
    for (auto [op, left, right] : chosen) {
      Builder builder(op);
      Operand lhs = quantize(builder, op.getLhs(), left);
      Value result =
          multiply(builder, lhs, quantize(builder, op.getRhs(), right),
                   op.getType(), native);
      if (Value addend = op.getAddend())
        result = AddOp::create(builder, op.getType(), result, addend);
      op.replaceAllUsesWith(result);
      op.erase();
    }
    addRemark(getOperation(),
              "a matmul stays out of fp8, which takes plain linear layers "
              "with sizes that are multiples of 16",
              unfit);
  }
};

} // namespace
} // namespace dsx
