// The types and attributes of the dsx dialect.

#pragma once

#include "dialect/Size.h"

#include "mlir/IR/BuiltinAttributes.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/Value.h"

namespace dsx {

struct MeshAxis {
  mlir::StringAttr name;
  int64_t size;

  friend bool operator==(const MeshAxis &, const MeshAxis &) = default;
  // NOLINTNEXTLINE(readability-identifier-naming): LLVM looks for this name.
  friend llvm::hash_code hash_value(const MeshAxis &axis) {
    return llvm::hash_combine(axis.name, axis.size);
  }
};

/// A part of a split dimension: `count` granules, which are not cut.
struct Segment {
  Size count, granule;
  bool reversed = false;

  friend bool operator==(const Segment &, const Segment &) = default;
  // NOLINTNEXTLINE(readability-identifier-naming): LLVM looks for this name.
  friend llvm::hash_code hash_value(const Segment &segment) {
    return llvm::hash_combine(segment.count, segment.granule, segment.reversed);
  }
};

struct Stretch {
  Size start, length;
};

enum class LayoutKind : uint8_t { Replicated, Varying, Partial, Split };

/// How a tensor lies along one axis of the mesh.
struct AxisLayout {
  mlir::StringAttr axis;
  LayoutKind kind;
  /// The dimension that is split.
  int64_t dim = 0;

  friend bool operator==(const AxisLayout &, const AxisLayout &) = default;
  // NOLINTNEXTLINE(readability-identifier-naming): LLVM looks for this name.
  friend llvm::hash_code hash_value(const AxisLayout &layout) {
    return llvm::hash_combine(layout.axis, layout.kind, layout.dim);
  }
};

} // namespace dsx

#include "dialect/Dialect.h.inc"

#define GET_ATTRDEF_CLASSES
#include "dialect/Attributes.h.inc"

#define GET_TYPEDEF_CLASSES
#include "dialect/Types.h.inc"

namespace dsx {

/// The version of model.mlir that this build writes, in `dsx.format`.
inline constexpr int64_t modelFormat = 1;

// The attributes of a module.
inline constexpr llvm::StringLiteral formatAttrName = "dsx.format";
inline constexpr llvm::StringLiteral meshAttrName = "dsx.mesh";
/// The last phase of the pipeline that ran.
inline constexpr llvm::StringLiteral phaseAttrName = "dsx.phase";
/// The options that it ran with.
inline constexpr llvm::StringLiteral optionsAttrName = "dsx.options";
/// The 16-bit type that f32 weights are read in, under mixed precision.
inline constexpr llvm::StringLiteral precisionAttrName = "dsx.precision";
/// What passes want the user to hear of: an array of strings.
inline constexpr llvm::StringLiteral remarksAttrName = "dsx.remarks";
/// Set where a rank has room for whole gradients between backwards.
inline constexpr llvm::StringLiteral keepsDeferredAttrName =
    "dsx.keeps_deferred";
/// Set where each data rank accumulates its own gradients, not the average.
inline constexpr llvm::StringLiteral localGradientsAttrName =
    "dsx.local_gradients";
/// Set once no pass may change how anything rounds; see dsx-pin-rounding.
inline constexpr llvm::StringLiteral reproducibleAttrName = "dsx.reproducible";
/// See dsx-sample-gradients.
inline constexpr llvm::StringLiteral samplesAttrName = "dsx.samples";
/// See Interface.memory_plan.
inline constexpr llvm::StringLiteral memoryPlanAttrName = "dsx.memory_plan";
/// How many consecutive ranks each host has, if collectives follow that.
inline constexpr llvm::StringLiteral hostRanksAttrName = "dsx.host_ranks";

// The attributes that dsx-pin-rounding gives to calls of libraries.
/// The operands whose last two dimensions are to lie the other way round.
inline constexpr llvm::StringLiteral transposedAttrName = "dsx.transposed";
/// See Dispatch.stream.
inline constexpr llvm::StringLiteral streamAttrName = "dsx.stream";

inline constexpr llvm::StringLiteral pipelineAxis = "pp";
inline constexpr llvm::StringLiteral replicaAxis = "replica";
inline constexpr llvm::StringLiteral expertAxis = "ep";
inline constexpr llvm::StringLiteral sequenceAxis = "sp";
inline constexpr llvm::StringLiteral tensorAxis = "tp";

/// Whether the ranks along `axis` share the work on one batch within a stage.
inline bool sharesBatch(llvm::StringRef axis) {
  return axis == sequenceAxis || axis == tensorAxis;
}

/// A rank's own piece of `whole` under an array of splits, which may be null.
TensorType applySplits(TensorType whole, mlir::ArrayAttr splits);
/// The one of an array of splits, which may be null, that is along `axis`.
SplitAttr findSplit(mlir::ArrayAttr splits, llvm::StringRef axis);

/// The mesh of the module around `op`.
MeshAttr getMesh(mlir::Operation *op);

/// The type that weights stored as `stored` are read in, in the module around
/// `op`.
TensorType getComputeType(mlir::Operation *op, TensorType stored);

inline TensorType typeOf(mlir::Value tensor) {
  return mlir::cast<TensorType>(tensor.getType());
}

inline llvm::ArrayRef<Size> shapeOf(mlir::Value tensor) {
  return typeOf(tensor).getShape();
}

inline mlir::Type elementOf(mlir::Value tensor) {
  return typeOf(tensor).getElementType();
}

} // namespace dsx
