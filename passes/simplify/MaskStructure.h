// Takes attention's dense masks apart into what the kernels can skip.

#pragma once

#include "dialect/Builder.h"

namespace dsx {

/// A tensor that is part of a mask `[batch, heads, queries, keys]`.
struct MaskPart {
  static MaskPart of(mlir::Value mask);
  /// The value's shape as four dimensions that broadcast to the mask.
  Shape getMaskShape() const;
  friend bool operator==(const MaskPart &, const MaskPart &) = default;

  /// Null for the index along its one dimension.
  mlir::Value value;
  /// The mask's dimension for each of the value's; -1 for those of size 1.
  llvm::SmallVector<int, 4> dims;
};

/// What a query must have for it to see a key.
class MaskStructure {
public:
  /// `scores` is the shape that masks broadcast to.
  MaskStructure(llvm::ArrayRef<Size> scores, bool causal);

  /// Adds a boolean mask, which must hold, or with `negated` must not.
  void require(mlir::Value mask, bool negated);
  /// Adds a mask that is added to the scores. Returns false, and changes
  /// nothing, unless that chooses between 0 and what hides a key.
  bool add(mlir::Value mask);

  /// Whether it is all causality, a window, segments and padding.
  bool isStructured() const { return isAllKnown; }
  /// Whether some query may see no key.
  bool mayBlind() const;
  /// How many of the added masks hide by the lowest float, not by an infinity.
  int countFinite() const { return finite; }

  /// Gives `op` the structure, or else a dense mask without what is causal.
  void applyTo(mlir::Operation *op) const;

private:
  struct Condition {
    MaskPart part;
    bool negated;
  };
  /// The query's side and the key's.
  using Pair = std::array<MaskPart, 2>;

  void collect(Condition condition, int depth);
  bool readPadding(const Condition &condition);
  bool readSegments(const Condition &condition);
  bool readWindow(const Condition &condition, bool &isCausal);
  llvm::SmallVector<mlir::Value> buildSegments(Builder &builder) const;

  Shape scores;
  bool isAllKnown = true;
  int finite = 0;
  /// By index. The conditions are all that do not just say so.
  bool causal;
  llvm::SmallVector<Condition> conditions;

  std::optional<Pair> positions;
  std::optional<int64_t> left, right;
  llvm::SmallVector<Pair> segments;
  /// Of the queries and of the keys.
  std::array<llvm::SmallVector<Condition>, 2> padding;
};

/// Whether a score of this value is hidden beside any that a model computes.
inline bool hidesKey(std::optional<double> score) {
  return score && *score < -1e30;
}

/// Segments with a position and a sequence for each of `length` tokens.
mlir::Value buildPlainSegments(Builder &builder, Size length);

} // namespace dsx
