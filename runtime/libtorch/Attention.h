// An attention instruction as tensors, and the ways to compute it that work on
// any device.

#pragma once

#include "runtime/libtorch/Bands.h"
#include "runtime/libtorch/Tensors.h"

#include <limits>

namespace dsx {

/// The score of a key that a query does not see.
constexpr double kHidden = -std::numeric_limits<double>::infinity();

uint64_t mixBits(uint64_t bits);

/// Where the queries or the keys of a part lie in the whole sequence.
struct Positions {
  int64_t operator[](int64_t index) const {
    return first + index + (index < run ? 0 : gap);
  }
  Positions skip(int64_t count) const {
    return {first + count, run - count, gap};
  }

  int64_t first = 0;
  int64_t run = 0;
  int64_t gap = 0;
};

/// The operands and results of dsx.attention or dsx.attention_grad, or of a
/// part of one. Those that it does not have are undefined.
struct Attention {
  /// Throws dsx::Error if the shapes do not fit each other.
  explicit Attention(const TensorTask &task);

  bool isEmpty() const {
    return query.numel() == 0 || key.numel() == 0 || value.numel() == 0;
  }
  bool isBackward() const { return grad.defined(); }
  /// Whether it is one softmax over all its keys, as the vendors' kernels have.
  bool isStandard() const { return softcap == 0 && !isFlat; }

  std::array<int64_t, 4> getScoreShape() const {
    return {query.size(0), query.size(1), query.size(2), key.size(2)};
  }

  /// For kernels that number the elements themselves: it differs from that of
  /// any other part of the same attention.
  uint64_t getPartKey() const;

  /// The mask as a contiguous addend, with broadcast dimensions of size 1.
  std::optional<at::Tensor> makeBias(at::ScalarType type) const;

  /// Which keys each query sees. This waits for a device that has segments.
  BandedMask findBands() const;

  at::Tensor query, key, value;
  /// In the shape of the scores.
  at::Tensor mask;
  at::Tensor querySegments, keySegments;
  /// A forward writes these, and a backward reads them.
  at::Tensor output, lse;
  at::Tensor grad, queryGrad, keyGrad, valueGrad, maskGrad;

  double scale, dropout, softcap;
  /// Decides the dropout mask. A backward has the key of its forward.
  uint64_t dropoutKey;
  bool causal;
  Window window;
  bool blindAverages;
  /// The output and the log-sum-exp cover more keys than it has.
  bool someKeys;
  /// All keys get the same weight, but the scores still get a gradient.
  bool isFlat = false;
  /// The element type that sums are taken in.
  at::ScalarType wide;
  /// Where this is part of a larger attention.
  int64_t firstSequence = 0;
  int64_t firstHead = 0;
  Positions queryPositions;
  Positions keyPositions;

private:
  void checkShapes() const;
};

/// Computes attention that has no segments and no window.
using AttentionKernel = std::function<void(const Attention &)>;

/// By the formula, which takes any such attention.
void runPlainAttention(const Attention &attention);

/// For a kernel that needs values as wide as the keys. Zeros that widen a head
/// change no score and no other result.
void runWithEqualWidths(const Attention &attention,
                        const AttentionKernel &kernel);

/// Gives `kernel` tiles of the bands, and so skips what is masked.
void runInTiles(const Attention &attention, const BandedMask &mask,
                std::span<const Band> bands, const AttentionKernel &kernel);

/// Writes what blind queries give, and the zeros that the keys' gradients are
/// then added to.
void clearResults(const Attention &attention, const BandedMask &mask);

} // namespace dsx
