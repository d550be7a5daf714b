// An attention instruction as tensors, and the way to compute it that works on
// any device and for any operands.

#pragma once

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

  int64_t first = 0;
  int64_t run = 0;
  int64_t gap = 0;
};

struct Attention {
  /// Throws dsx::Error if the shapes do not fit each other.
  explicit Attention(const TensorTask &task);

  bool isEmpty() const {
    return query.numel() == 0 || key.numel() == 0 || value.numel() == 0;
  }
  bool wantsMaskGrad() const { return task.outputs.size() == 4; }

  std::array<int64_t, 4> getScoreShape() const {
    return {query.size(0), query.size(1), query.size(2), key.size(2)};
  }

  /// Decides the dropout mask. A backward has the key of its forward.
  uint64_t getDropoutKey() const {
    return mixBits(mixBits(task.seed + 1) + action.stream());
  }

  /// For kernels that number the elements themselves: it differs from that of
  /// any other part of the same attention.
  uint64_t getPartKey() const;

  /// The mask as a contiguous addend, with broadcast dimensions of size 1.
  std::optional<at::Tensor> makeBias(at::ScalarType type) const;

  const TensorTask &task;
  const proto::Attention &action;
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  /// In the shape of the scores; undefined if there is none.
  at::Tensor mask;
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

void runPlainAttention(const Attention &attention);

} // namespace dsx
