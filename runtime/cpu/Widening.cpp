// Keeps the f32 copies in an arena of their own.

#include "runtime/cpu/Widening.h"

#include "runtime/cpu/Arena.h"
#include "runtime/cpu/HostCode.h"
#include "runtime/program/ArenaPlanner.h"

#include <ATen/ops/from_blob.h>

namespace dsx {

at::ScalarType getMatmulType(at::ScalarType type) {
  static const bool kNoBFloat16 =
      lacksHostFeature("avx512bf16") || lacksHostFeature("bf16");
  static const bool kNoHalf =
      lacksHostFeature("avx512fp16") || lacksHostFeature("fullfp16");
  bool emulated =
      (type == at::kBFloat16 && kNoBFloat16) || (type == at::kHalf && kNoHalf);
  return emulated ? at::kFloat : type;
}

static int64_t countWideBytes(const at::Tensor &tensor) {
  int64_t bytes = tensor.numel() * int64_t{sizeof(float)};
  return (bytes + kArenaAlignment - 1) / kArenaAlignment * kArenaAlignment;
}

void lendWideMatrices(at::TensorList like,
                      const std::function<void(at::TensorList)> &body) {
  // Never destroyed, as the shared arena is not.
  static auto *scratch = new Arena;
  int64_t bytes = kArenaAlignment;
  for (const at::Tensor &tensor : like)
    bytes += countWideBytes(tensor);
  scratch->lend(bytes, [&](std::byte *next) {
    std::vector<at::Tensor> wide;
    for (const at::Tensor &tensor : like) {
      bool transposed = tensor.stride(-2) == 1 && tensor.stride(-1) > 1;
      at::Tensor rows = transposed ? tensor.mT() : tensor;
      rows = at::from_blob(next, rows.sizes(), at::kFloat);
      wide.push_back(transposed ? rows.mT() : rows);
      next += countWideBytes(tensor);
    }
    body(wide);
  });
}

} // namespace dsx
