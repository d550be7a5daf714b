// The ways to compress a message, as ordinary ops.

#pragma once

#include "dialect/Builder.h"

namespace dsx {

/// Each block of elements becomes its codes and then one f32 scale, so a
/// message can be cut and joined between blocks without being decoded. bf16 has
/// the range of f32, and so no scale.
///
/// Blocks are `f32[..., blocks, planes, lanes]`. Codes narrower than a byte
/// share it with those in the same lane of the other planes, which packs them
/// without moving anything between lanes.
class Codec {
public:
  enum class Kind : uint8_t { BF16, E4M3, E5M2, Int8, Int4, Sign };

  Codec(Kind kind) : kind(kind) {}
  /// "loco" is int4, for which the caller keeps the error.
  static std::optional<Codec> parse(llvm::StringRef name);

  /// The elements in a block, for rows of `length`.
  int64_t chooseWidth(Size length) const;

  /// Cuts the last dimension into blocks, of which zeros fill the last. They
  /// are f32, unless there is an `element`.
  mlir::Value cut(Builder &builder, mlir::Value rows, int64_t width,
                  mlir::Type element = nullptr) const;
  /// Undoes that.
  static mlir::Value join(Builder &builder, mlir::Value blocks, Size length,
                          mlir::Type element);

  /// To `ui8[..., blocks, bytes]` or `bf16[..., blocks, lanes]`, and back.
  mlir::Value encode(Builder &builder, mlir::Value blocks) const;
  mlir::Value decode(Builder &builder, mlir::Value message) const;
  /// What decoding would give. It shares its ops with `encode`.
  mlir::Value round(Builder &builder, mlir::Value blocks) const;

private:
  struct Quantized {
    mlir::Value codes, scale;
  };

  int64_t getPlanes() const;
  mlir::Type getCodeType(Builder &builder) const;
  Quantized quantize(Builder &builder, mlir::Value blocks) const;
  mlir::Value dequantize(Builder &builder, Quantized quantized) const;
  /// For each plane, `factor` times the value of its lowest bit in a byte.
  mlir::Value placeInByte(Builder &builder, int64_t factor) const;

  Kind kind;
};

/// The greatest finite number of an 8-bit float type.
double getLargest(mlir::Type fp8);

/// The f32 factor between `values` and codes of at most `largest`, over `dims`.
/// It is not finite if any value is not.
mlir::Value findScale(Builder &builder, mlir::Value values,
                      llvm::ArrayRef<int64_t> dims, double largest);

/// `values` over that.
mlir::Value unscale(Builder &builder, mlir::Value values, mlir::Value scale);

} // namespace dsx
