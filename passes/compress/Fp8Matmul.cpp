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
  if (isa<UnpackOp, DequantizeOp>(op))
    return true;
  return (op->hasTrait<trait::View>() || op->hasTrait<trait::Collective>() ||
          isa<CastOp, WaitOp>(op)) &&
         op->getNumOperands() > 0 && isWeight(op->getOperand(0));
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

/// Gives tensors their scales and codes.
class Quantizer {
public:
  explicit Quantizer(ModuleOp module) {
    module.walk([&](SaveOp save) { offloads |= save.getOffloaded(); });
    for (BucketOp bucket : module.getOps<BucketOp>())
      if (bucket.isSharded())
        sharded.insert_range(bucket.getMembers());
  }

  /// Beneath any transpose, so that the matmuls of a tensor share its codes.
  Operand quantize(Builder &builder, Value matrix, bool isGradient) {
    if (auto transpose = matrix.getDefiningOp<TransposeOp>()) {
      auto [codes, scale] = quantize(builder, transpose.getInput(), isGradient);
      return {builder.transpose(codes, transpose.getPermutation()), scale};
    }
    MLIRContext *context = builder.getContext();
    Type fp8 = isGradient ? Type(Float8E5M2Type::get(context))
                          : Float8E4M3FNType::get(context);
    Value scale = getScale(builder, matrix, getLargest(fp8));
    matrix = builder.cast(matrix, builder.getF32Type());
    return {builder.cast(unscale(builder, matrix, scale), fp8),
            builder.reshape(scale, {})};
  }

private:
  /// The parameter that `matrix` is all of, if that is sharded. Any other may
  /// be written unnoticed between a forward and its backward.
  Attribute findParameter(Value matrix) const {
    auto unpack = matrix.getDefiningOp<UnpackOp>();
    return unpack && sharded.contains(unpack.getTargetAttr())
               ? unpack.getTargetAttr()
               : nullptr;
  }

  /// The greatest of each row is found where the rows are computed.
  static Value findRowMaxima(Value matrix) {
    Value rows = matrix;
    if (auto reshape = matrix.getDefiningOp<ReshapeOp>();
        reshape && shapeOf(reshape.getInput()).size() > 1)
      rows = reshape.getInput();
    Operation *producer = rows.getDefiningOp();
    if (!producer->hasTrait<trait::Elementwise>())
      return matrix;
    Builder builder(producer);
    builder.setInsertionPointAfter(producer);
    return builder.reduce("max", builder.map<AbsOp>(rows),
                          {typeOf(rows).getRank() - 1});
  }

  /// A backward has the forward's weights, and so takes their scales from it.
  Value getScale(Builder &builder, Value matrix, double largest) {
    auto function = cast<FuncOp>(builder.getBlock()->getParentOp());
    std::pair key(function.getNumber().value_or(0), findParameter(matrix));
    if (SaveOp save = saves.lookup(key);
        save && function.getKind() == "backward")
      return SavedOp::create(builder, save.getValue().getType(),
                             save.getIndex());
    // Before it is widened, or its two kernels would pass an f32 copy along.
    Value maxima = findRowMaxima(matrix);
    Value scale = builder.reshape(
        findScale(builder, maxima,
                  llvm::to_vector(llvm::seq(typeOf(maxima).getRank())),
                  largest),
        {1, 1});
    if (key.second && !offloads && function.getKind() == "forward" &&
        !saves.contains(key))
      saves.try_emplace(
          key, SaveOp::create(builder, scale, firstSlot + saves.size()));
    return scale;
  }

  /// Far beyond those that a stage's functions have.
  static constexpr uint64_t firstSlot = 900000;

  /// Then a stage's activation buffer is on the host, and can hold no scale.
  bool offloads = false;
  DenseSet<Attribute> sharded;
  /// By stage and parameter.
  DenseMap<std::pair<int64_t, Attribute>, SaveOp> saves;
};

/// A gradient's codes are needed both ways round, so they are turned. Of any
/// other tensor, the transpose is cast.
Value transposeCodes(Builder &builder, Value codes) {
  if (isa<Float8E5M2Type>(elementOf(codes)))
    return builder.cast(
        builder.cast(builder.transpose(codes, {1, 0}), builder.getF32Type()),
        elementOf(codes));
  auto scaled = codes.getDefiningOp<CastOp>().getInput().getDefiningOp<MulOp>();
  Value source = scaled.getLhs();
  if (auto widened = source.getDefiningOp<CastOp>())
    source = widened.getInput();
  source = builder.cast(builder.transpose(source, {1, 0}), elementOf(scaled));
  return builder.cast(builder.map<MulOp>(source, scaled.getRhs()),
                      elementOf(codes));
}

/// `matrix` with both sizes in whole tiles. It lies row by row in memory, since
/// an elementwise op or a concatenation makes it.
Value layOut(Builder &builder, Value matrix) {
  if (auto transpose = matrix.getDefiningOp<TransposeOp>();
      transpose && transpose.getInput().getDefiningOp<TransposeOp>())
    matrix = transpose.getInput().getDefiningOp<TransposeOp>().getInput();
  if (auto transpose = matrix.getDefiningOp<TransposeOp>())
    matrix = transposeCodes(builder, transpose.getInput());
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
          /*writes=*/nullptr, /*picks=*/nullptr, /*factors=*/nullptr)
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
    Quantizer quantizer(getOperation());
    for (auto [op, left, right] : chosen) {
      Builder builder(op);
      Operand lhs = quantizer.quantize(builder, op.getLhs(), left);
      Operand rhs = quantizer.quantize(builder, op.getRhs(), right);
      Value result = multiply(builder, lhs, rhs, op.getType(), native);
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
