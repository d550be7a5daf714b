// The instructions that libtorch computes alike on every device. Program.proto
// says what each one does.

#pragma once

#include "runtime/libtorch/Tensors.h"

namespace dsx {

using TensorAction = std::function<void(const TensorTask &)>;

/// The type that a device best computes matmuls of a given type in.
using MatmulType = at::ScalarType (*)(at::ScalarType);

struct Matmul {
  void compute();

  at::Tensor lhs;
  at::Tensor rhs;
  /// May be undefined, or `output` itself.
  at::Tensor addend;
  at::Tensor output;
};

/// Throws dsx::Error if the shapes do not fit each other.
Matmul readMatmul(const TensorTask &task);

void runScaledMatmul(const TensorTask &task, MatmulType getMatmulType);
void runScan(const TensorTask &task);
void runCopy(const TensorTask &task);
void runEmbedding(const TensorTask &task);
void runEmbeddingGrad(const TensorTask &task);

/// Throws dsx::Error if the dispatcher has no such op.
TensorAction prepareDispatch(const proto::Dispatch &dispatch,
                             MatmulType getMatmulType);

// Sorting rows by expert, and matmuls of the sorted rows.

/// The elements of a tensor of counts, on the host. Throws dsx::Error unless
/// they are i64s, none of them negative.
std::vector<int64_t> readCounts(const at::Tensor &counts);

struct GroupedMatmul {
  at::Tensor rows, weights, results, counts;
  /// The output is then `weights`, their gradient, and otherwise `results`.
  bool ofWeights;
};

/// Throws dsx::Error if the shapes do not fit each other.
GroupedMatmul readGroupedMatmul(const TensorTask &task);

/// Reads the counts, for which the host must wait on a device.
void runHostExperts(const TensorTask &task,
                    const std::function<void(Matmul)> &multiply);

} // namespace dsx
