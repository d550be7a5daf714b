// libtorch gives all f32 matmuls to MKL, which leaves AVX-512 unused on AMD's
// processors. There, oneDNN is 1.1 to 1.9 times as fast. But it keeps a kernel
// of almost 1 MB for each shape, and batches come in many. So the side that
// counts tokens is cut into pieces of a few lengths.

#include "runtime/cpu/Arena.h"
#include "runtime/cpu/HostActions.h"
#include "runtime/cpu/HostCode.h"
#include "runtime/program/ArenaPlanner.h"

#include <ATen/Context.h>
#include <ATen/ops/from_blob.h>

#include <bit>
#include <mutex>
#include <set>

namespace at::native {
// libtorch exports this but installs no header for it. It is weak so that a
// build without it still loads.
// NOLINTNEXTLINE(readability-identifier-naming)
[[gnu::weak]] TORCH_API void mkldnn_matmul(const Tensor &lhs, const Tensor &rhs,
                                           const Tensor &output, float beta,
                                           float alpha);
} // namespace at::native

namespace dsx {

static bool prefersOneDnn() {
#if defined(__x86_64__)
  static const bool kFaster =
      __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bw") &&
      at::hasMKL() && at::hasMKLDNN() && &at::native::mkldnn_matmul != nullptr;
  return kFaster && at::globalContext().userEnabledMkldnn();
#else
  return false;
#endif
}

/// oneDNN is slower on small or thin matrices, and would copy one with gaps.
static bool suitsOneDnn(const Matmul &matmul) {
  constexpr int64_t kShortestSide = 32, kFewestTerms = 1 << 24;
  for (const at::Tensor &matrix : {matmul.lhs, matmul.rhs, matmul.output})
    if (matrix.dim() != 2 || matrix.scalar_type() != at::kFloat ||
        std::min(matrix.size(0), matrix.size(1)) < kShortestSide ||
        !matrix.is_non_overlapping_and_dense())
      return false;
  return matmul.output.numel() * matmul.lhs.size(1) >= kFewestTerms;
}

/// Bounds the kernels of a model whose matmuls vary on their other sides too.
/// That makes the rounding depend on earlier shapes, so a deterministic run
/// leaves the bound to oneDNN's own cache.
static bool hasRoomForKernel(const Matmul &matmul) {
  if (at::globalContext().deterministicAlgorithms())
    return true;
  constexpr size_t kMostKernels = 128;
  static std::mutex mutex;
  static std::set<std::array<int64_t, 6>> kernels;
  const auto &[lhs, rhs, addend, output] = matmul;
  std::array<int64_t, 6> kernel{lhs.size(0),   lhs.size(1),   rhs.size(1),
                                lhs.stride(0), rhs.stride(0), addend.defined()};
  std::scoped_lock lock(mutex);
  if (kernels.size() < kMostKernels)
    kernels.insert(kernel);
  return kernels.contains(kernel);
}

/// The addend, if there is one, is the output.
static void computePiece(Matmul piece) {
  if (suitsOneDnn(piece) && hasRoomForKernel(piece))
    at::native::mkldnn_matmul(piece.lhs, piece.rhs, piece.output,
                              piece.addend.defined() ? 1 : 0, 1);
  else
    piece.compute();
}

/// For few rows MKL reads the right operand where it lies. If its rows are
/// whole pages apart they share a few sets of the cache, which a short run of
/// them still fits. That is 1.5 times as fast.
static void computeByMkl(Matmul matmul) {
  constexpr int64_t kPage = 1024, kTerms = 128, kFewestRows = 32,
                    kMostRows = 192;
  const auto &[lhs, rhs, addend, output] = matmul;
  if (rhs.dim() != 2 || rhs.scalar_type() != at::kFloat || rhs.stride(1) != 1 ||
      rhs.stride(0) % kPage != 0 || rhs.size(0) < 2 * kTerms ||
      lhs.stride(1) != 1 || lhs.size(0) < kFewestRows ||
      lhs.size(0) > kMostRows)
    return matmul.compute();
  for (int64_t first = 0; first < rhs.size(0); first += kTerms)
    Matmul{lhs.slice(1, first, first + kTerms),
           rhs.slice(0, first, first + kTerms), first == 0 ? addend : output,
           output}
        .compute();
}

void computeOnHost(Matmul matmul) {
  constexpr int64_t kShortestPiece = 128, kLongestPiece = 1024;
  if (!prefersOneDnn() || !suitsOneDnn(matmul))
    return computeByMkl(std::move(matmul));
  auto &[lhs, rhs, addend, output] = matmul;
  bool adds = addend.defined();
  if (adds && !addend.is_same(output))
    output.copy_(addend);
  if (!output.is_contiguous())
    std::tie(lhs, rhs, output) = std::tuple(rhs.t(), lhs.t(), output.t());

  // Tokens are the rows of `lhs` as it lies in memory: those of the result, or
  // in a weight's gradient the terms of each sum.
  bool byRows = lhs.is_contiguous();
  int64_t tokens = lhs.size(byRows ? 0 : 1);
  for (int64_t start = 0, length = 0; start < tokens; start += length) {
    length = std::min(tokens - start, kLongestPiece);
    bool whole = length >= kShortestPiece;
    if (whole)
      length = static_cast<int64_t>(std::bit_floor<uint64_t>(length));
    at::Tensor sum = byRows ? output.narrow(0, start, length) : output;
    Matmul piece{lhs.narrow(byRows ? 0 : 1, start, length),
                 byRows ? rhs : rhs.narrow(0, start, length),
                 adds || (!byRows && start > 0) ? sum : at::Tensor(), sum};
    whole ? computePiece(std::move(piece)) : piece.compute();
  }
}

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

/// Calls `body` with an uninitialised f32 matrix, or batch of them, for each of
/// `like`: of its shape, and transposed if it is. They lie in an arena of their
/// own.
static void lendWideMatrices(at::TensorList like,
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

void multiplyOnHost(Matmul matmul) {
  at::ScalarType type = matmul.lhs.scalar_type();
  if (getMatmulType(type) == type)
    return computeOnHost(std::move(matmul));
  if (matmul.output.scalar_type() == at::kFloat)
    return lendWideMatrices({matmul.lhs, matmul.rhs}, [&](at::TensorList wide) {
      computeOnHost({wide[0].copy_(matmul.lhs), wide[1].copy_(matmul.rhs),
                     matmul.addend, matmul.output});
    });
  lendWideMatrices(
      {matmul.lhs, matmul.rhs, matmul.output}, [&](at::TensorList wide) {
        const at::Tensor &sum = wide[2];
        computeOnHost(
            {wide[0].copy_(matmul.lhs), wide[1].copy_(matmul.rhs),
             matmul.addend.defined() ? sum.copy_(matmul.addend) : at::Tensor(),
             sum});
        matmul.output.copy_(sum);
      });
}

} // namespace dsx
