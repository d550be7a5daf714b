// Quantises blocks, and lays their codes and scales out as bytes.

#include "passes/compress/Codec.h"

#include "llvm/ADT/StringSwitch.h"

using namespace mlir;

namespace dsx {
namespace {

constexpr int64_t scaleBytes = 4;
/// The code of zero among the 16 of int4.
constexpr double int4Zero = 8;

Type getByteType(Builder &builder) {
  return builder.getIntegerType(8, /*isSigned=*/false);
}

/// `value` with its last `count` dimensions replaced by `last`.
Value reshapeEnd(Builder &builder, Value value, size_t count,
                 ArrayRef<Size> last) {
  Shape shape(shapeOf(value).drop_back(count));
  llvm::append_range(shape, last);
  return builder.reshape(value, shape);
}

Value reinterpretAs(Builder &builder, Value value, Type element) {
  TensorType from = typeOf(value), to = from.withElementType(element);
  Shape shape(from.getShape());
  shape.back() =
      ceilDiv(shape.back() * from.getElementBytes(), to.getElementBytes());
  return builder.reinterpret(value, to.withShape(shape));
}

} // namespace

double getLargest(Type fp8) {
  return APFloat::getLargest(cast<FloatType>(fp8).getFloatSemantics())
      .convertToDouble();
}

Value findScale(Builder &builder, Value values, ArrayRef<int64_t> dims,
                double largest) {
  Value greatest =
      builder.cast(builder.reduce("max", builder.map<AbsOp>(values), dims),
                   builder.getF32Type());
  Value scale = builder.map<DivOp>(greatest, builder.scalar(largest, greatest));
  // Zeros need a scale too, and its inverse must be finite.
  return builder.map<MaxOp>(scale, builder.scalar(0x1p-126, greatest));
}

Value unscale(Builder &builder, Value values, Value scale) {
  return builder.map<MulOp>(
      values, builder.map<DivOp>(builder.scalar(1, scale), scale));
}

std::optional<Codec> Codec::parse(StringRef name) {
  return llvm::StringSwitch<std::optional<Codec>>(name)
      .Case("bf16", Kind::BF16)
      .Case("e4m3", Kind::E4M3)
      .Case("e5m2", Kind::E5M2)
      .Case("int8", Kind::Int8)
      .Cases({"int4", "loco"}, Kind::Int4)
      .Case("sign", Kind::Sign)
      .Default(std::nullopt);
}

int64_t Codec::getPlanes() const {
  if (kind == Kind::Sign)
    return 8;
  return kind == Kind::Int4 ? 2 : 1;
}

Type Codec::getCodeType(Builder &builder) const {
  if (kind == Kind::E4M3)
    return Float8E4M3FNType::get(builder.getContext());
  if (kind == Kind::E5M2)
    return Float8E5M2Type::get(builder.getContext());
  return kind == Kind::Int8 ? builder.getI8Type() : getByteType(builder);
}

int64_t Codec::chooseWidth(Size length) const {
  // With 15 levels, an outlier must spoil few of its neighbours.
  int64_t widest = kind == Kind::Int4 ? 64 : 256;
  int64_t known = length.getConstant().value_or(0);
  if (known == 0)
    return widest;
  // As even as blocks can be, with each scale on a boundary of its size.
  int64_t unit = scaleBytes * getPlanes();
  int64_t blocks = llvm::divideCeilSigned(known, widest);
  return llvm::divideCeilSigned(known, blocks * unit) * unit;
}

Value Codec::cut(Builder &builder, Value rows, int64_t width,
                 Type element) const {
  Size blocks = ceilDiv(shapeOf(rows).back(), width);
  rows = builder.pad(rows, typeOf(rows).getRank() - 1, 0, blocks * width);
  return builder.cast(
      reshapeEnd(builder, rows, 1, {blocks, getPlanes(), width / getPlanes()}),
      element ? element : builder.getF32Type());
}

Value Codec::join(Builder &builder, Value blocks, Size length, Type element) {
  Value rows = reshapeEnd(builder, builder.cast(blocks, element), 3,
                          {product(shapeOf(blocks).take_back(3))});
  return builder.slice(rows, typeOf(rows).getRank() - 1, 0, length);
}

Codec::Quantized Codec::quantize(Builder &builder, Value blocks) const {
  int64_t rank = typeOf(blocks).getRank();
  SmallVector<int64_t> dims{rank - 2, rank - 1};
  Type type = getCodeType(builder);
  auto number = [&](double value) { return builder.scalar(value, blocks); };
  if (kind == Kind::Sign) {
    int64_t width =
        product(shapeOf(blocks).take_back(2)).getConstant().value_or(1);
    Value squares =
        builder.reduce("sum", builder.map<MulOp>(blocks, blocks), dims);
    Value mean =
        builder.map<DivOp>(squares, number(static_cast<double>(width)));
    return {builder.cast(builder.map<LeOp>(number(0), blocks), type),
            builder.map<SqrtOp>(mean)};
  }
  double largest = kind == Kind::Int4 ? 7 : 127;
  Value scale = findScale(builder, blocks, dims,
                          isa<FloatType>(type) ? getLargest(type) : largest);
  Value codes = unscale(builder, blocks, scale);
  if (isa<FloatType>(type))
    return {builder.cast(codes, type), scale};
  codes = builder.map<FloorOp>(builder.map<AddOp>(codes, number(0.5)));
  // NaN has no integer. The scale carries it.
  codes =
      builder.map<SelectOp>(builder.map<EqOp>(codes, codes), codes, number(0));
  if (kind == Kind::Int4)
    codes = builder.map<AddOp>(codes, number(int4Zero));
  return {builder.cast(codes, type), scale};
}

Value Codec::dequantize(Builder &builder, Quantized quantized) const {
  auto [codes, scale] = quantized;
  Value levels = builder.cast(codes, builder.getF32Type());
  if (kind == Kind::Sign)
    return builder.map<SelectOp>(
        builder.map<EqOp>(levels, builder.scalar(0, levels)),
        builder.map<NegOp>(scale), scale);
  if (kind == Kind::Int4)
    levels = builder.map<SubOp>(levels, builder.scalar(int4Zero, levels));
  return builder.map<MulOp>(levels, scale);
}

Value Codec::round(Builder &builder, Value blocks) const {
  return dequantize(builder, quantize(builder, blocks));
}

Value Codec::placeInByte(Builder &builder, int64_t factor) const {
  auto places = llvm::map_to_vector(llvm::seq(getPlanes()), [&](int64_t plane) {
    return factor << (8 - 8 / getPlanes() * (plane + 1));
  });
  return LiteralOp::create(
      builder, deriveType(getByteType(builder), {getPlanes(), 1}, {}),
      builder.getDenseI64ArrayAttr(places));
}

Value Codec::encode(Builder &builder, Value blocks) const {
  if (kind == Kind::BF16)
    return reshapeEnd(builder, builder.cast(blocks, builder.getBF16Type()), 2,
                      {shapeOf(blocks).back()});
  auto [codes, scale] = quantize(builder, blocks);
  int64_t planeDim = typeOf(blocks).getRank() - 2;
  if (getPlanes() > 1)
    codes = builder.reduce(
        "sum", builder.map<MulOp>(codes, placeInByte(builder, 1)), {planeDim});
  auto asBytes = [&](Value part) {
    return reinterpretAs(builder,
                         reshapeEnd(builder, part, 2, {shapeOf(part).back()}),
                         getByteType(builder));
  };
  return builder.concat({asBytes(codes), asBytes(scale)}, planeDim);
}

Value Codec::decode(Builder &builder, Value message) const {
  if (kind == Kind::BF16)
    return builder.cast(
        reshapeEnd(builder, message, 1, {1, shapeOf(message).back()}),
        builder.getF32Type());
  Size lanes = shapeOf(message).back() - scaleBytes;
  auto read = [&](Size start, Size bytes, Type element) {
    Value part =
        builder.slice(message, typeOf(message).getRank() - 1, start, bytes);
    part = reinterpretAs(builder, part, element);
    return reshapeEnd(builder, part, 1, {1, shapeOf(part).back()});
  };
  Value codes = read(0, lanes, getCodeType(builder));
  if (getPlanes() > 1)
    codes = builder.map<AndOp>(
        codes, placeInByte(builder, (1 << (8 / getPlanes())) - 1));
  if (kind == Kind::Int4) {
    Type real = builder.getF32Type();
    Value shift = builder.cast(placeInByte(builder, 1), real);
    codes = unscale(builder, builder.cast(codes, real), shift);
  }
  return dequantize(builder,
                    {codes, read(lanes, scaleBytes, builder.getF32Type())});
}

} // namespace dsx
