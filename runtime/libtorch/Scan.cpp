// The chunked form of a gated linear recurrence, in libtorch's matmuls.
//
// Within a chunk that starts from the state S, let D[i, j] be the decay from
// token j to token i, and score(a, b) the products of rows a[i] and b[j] under
// it. With q' and k' decayed from the chunk's start, and k" to its end:
//   U = V, or for the delta rule (I + beta score(k, k))^-1 beta (V - k' S)
//   output = q' S + score(q, k) U
//   next S = decayed S + k"^T U
// Tensors here are [chunk, row, group, head in the group, token, feature].

#include "runtime/libtorch/Scan.h"

#include "runtime/libtorch/Actions.h"
#include "runtime/program/Error.h"
#include "runtime/program/ScanSpan.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/threshold.h>

#include <cmath>

namespace dsx {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;

/// The logarithm of a decay that counts as zero. Smaller ones would lead to
/// subnormal numbers, which processors are slow on.
constexpr double kFaded = -50;

/// The operands that the forward and the backward share.
struct Scan {
  Scan(at::TensorList operands, int64_t chunk)
      : query(operands[0]), key(operands[1]), value(operands[2]),
        decay(operands[3]), beta(operands.size() > 5 ? operands[5] : Tensor()),
        chunk(chunk) {
    if (key.dim() != 4 || value.dim() != 4 || decay.dim() != 4 || chunk < 1)
      fail("a scan needs 4 dimensions, and tokens in a chunk");
    int64_t rows = value.size(0), heads = value.size(2);
    tokens = value.size(1);
    groups = key.size(2);
    if (heads % std::max<int64_t>(groups, 1) != 0 || (heads > 0 && groups == 0))
      fail("a scan cannot share ", heads, " heads among ", groups, " keys");
    expect(key, {rows, tokens, groups, key.size(3)});
    expect(query, key.sizes());
    expect(decay, {rows, tokens, heads, decay.size(3) == 1 ? 1 : key.size(3)});
    if (beta.defined())
      expect(beta, {rows, tokens, heads, 1});
    stateShape = {rows, heads, key.size(3), value.size(3)};
    statesShape = stateShape;
    statesShape.insert(statesShape.begin() + 1, (tokens + chunk - 1) / chunk);
    spanTokens = chunk * ScanSpan({rows * heads, tokens, key.size(3),
                                   value.size(3), decay.size(3), chunk},
                                  value.is_cpu())
                             .chunks;
  }

  void expect(const Tensor &tensor, at::IntArrayRef shape) const {
    if (tensor.sizes() != shape || tensor.scalar_type() != value.scalar_type())
      fail("a scan of the values ", value.sizes(), " needs ", shape, " of ",
           value.scalar_type(), ", not ", tensor.sizes(), " of ",
           tensor.scalar_type());
  }

  Tensor splitHeads(const Tensor &tensor, int64_t dim) const {
    return tensor.unflatten(dim, {groups, tensor.size(dim) / groups});
  }

  Tensor query, key, value, decay, beta;
  int64_t chunk, tokens, groups, spanTokens;
  std::vector<int64_t> stateShape, statesShape;
};

/// Some chunks in a row, with all of them that does not depend on the state.
class Span {
public:
  Span(const Scan &scan, int64_t first)
      : scan(scan), first(first),
        length(std::min(scan.spanTokens, scan.tokens - first)),
        chunks((length + scan.chunk - 1) / scan.chunk), query(load(scan.query)),
        key(load(scan.key)), value(load(scan.value)),
        isPerKey(scan.decay.size(3) != 1) {
    // In f64, since the differences of these sums are what counts.
    Tensor sums =
        load(scan.decay).clamp_min(2 * kFaded).cumsum(-2, at::kDouble);
    Tensor total = sums.narrow(-2, scan.chunk - 1, 1);
    Tensor later =
        at::full({scan.chunk, scan.chunk}, -HUGE_VAL, value.options()).triu_(1);
    pairs = (sums.unsqueeze(-2) - sums.unsqueeze(-3)).to(value.scalar_type());
    pairs = fade(pairs.add_(later.unsqueeze(-1)));
    pairs = isPerKey ? pairs : pairs.squeeze(-1);
    toEnd = fade(total - sums);
    fromStart = fade(sums);
    kept = fromStart.narrow(-2, scan.chunk - 1, 1).mT();
    readers = query * fromStart;
    writers = key * toEnd;
    attention = score(query, key);
    if (!scan.beta.defined())
      return;
    beta = load(scan.beta);
    erasers = key * fromStart;
    overlaps = score(key, key);
    inverse = at::linalg_solve_triangular(
        overlaps * beta, at::eye(scan.chunk, value.options()), /*upper=*/false,
        /*left=*/true, /*unitriangular=*/true);
  }

  /// Returns the state after it.
  Tensor forward(Tensor state, const Tensor &output, const Tensor &states) {
    Tensor starts = viewStates(states);
    Tensor written = beta.defined() ? at::empty_like(value) : value;
    for (int64_t index = 0; index < chunks; ++index) {
      starts[index].copy_(state);
      if (beta.defined())
        written[index].copy_(inverse[index].matmul(
            (value[index] - erasers[index].matmul(state)).mul_(beta[index])));
      state = writers[index]
                  .mT()
                  .matmul(written[index])
                  .addcmul_(state, kept[index]);
    }
    store(output, readers.matmul(starts).add_(attention.matmul(written)));
    return state;
  }

  /// Takes the gradient of the state after it, and returns that of the state
  /// before. `grads` are the results of dsx.scan_grad.
  Tensor backward(Tensor stateGrad, const Tensor &outputGrad,
                  const Tensor &states, at::TensorList grads) {
    Tensor starts = viewStates(states).contiguous(), grad = load(outputGrad);
    Tensor errors, written = value;
    if (beta.defined()) {
      errors = value - erasers.matmul(starts);
      written = inverse.matmul(errors * beta);
    }
    // For the delta rule, this becomes the gradient of beta times the errors.
    Tensor writtenGrad = attention.mT().matmul(grad);
    Tensor read = readers.mT().matmul(grad), endGrads = at::empty_like(starts);
    for (int64_t index = chunks; index-- > 0;) {
      endGrads[index].copy_(stateGrad);
      Tensor own = writtenGrad[index].add_(writers[index].matmul(stateGrad));
      stateGrad = read[index].addcmul_(stateGrad, kept[index]);
      if (!beta.defined())
        continue;
      own.copy_(inverse[index].mT().matmul(own));
      stateGrad.sub_(erasers[index].mT().matmul(own * beta[index]));
    }

    Tensor readersGrad = grad.matmul(starts.mT());
    Tensor writersGrad = written.matmul(endGrads.mT());
    Tensor queryGrad = sumHeads(readersGrad * fromStart);
    Tensor keyGrad = sumHeads(writersGrad * toEnd);
    // That of the sum of the decays up to each token.
    Tensor sumsGrad = sumKeys(readersGrad.mul_(readers));
    addScoreGrads(grad.matmul(written.mT()), attention, query, queryGrad,
                  keyGrad, sumsGrad);
    if (beta.defined()) {
      Tensor systemGrad = writtenGrad.matmul(written.mT()).tril_(-1).neg_();
      store(grads[5], (writtenGrad * errors).sum(-1, true) +
                          (systemGrad * overlaps).sum(-1, true));
      addScoreGrads(systemGrad.mul_(beta), overlaps, key, keyGrad, keyGrad,
                    sumsGrad);
      Tensor erased = writtenGrad.mul_(beta).matmul(starts.mT());
      keyGrad.sub_(sumHeads(erased * fromStart));
      sumsGrad.sub_(sumKeys(erased.mul_(erasers)));
    }
    // A token's decay acts on the later tokens, on what the earlier ones leave
    // in the state, and on the state itself.
    Tensor left = sumKeys(writersGrad.mul_(writers));
    Tensor decayGrad = sumsGrad.flip(-2).cumsum_(-2).flip(-2);
    decayGrad.slice(-2, 1).add_(left.cumsum_(-2).slice(-2, 0, -1));
    decayGrad.add_(sumKeys(endGrads.mul_(starts).sum(-1, true).mT()) *
                   kept.mT());
    store(grads[0], queryGrad);
    store(grads[1], keyGrad);
    store(grads[2], writtenGrad);
    store(grads[3], decayGrad);
    return stateGrad;
  }

private:
  /// Zeros fill the last chunk, and so leave the state alone.
  Tensor load(const Tensor &all) const {
    Tensor own = all.narrow(1, first, length);
    if (int64_t missing = chunks * scan.chunk - length)
      own = at::constant_pad_nd(own, {0, 0, 0, 0, 0, missing});
    return view(own).contiguous();
  }

  Tensor view(const Tensor &own) const {
    return scan.splitHeads(own, 2)
        .unflatten(1, {chunks, scan.chunk})
        .permute({1, 0, 3, 4, 2, 5});
  }

  void store(const Tensor &all, const Tensor &values) const {
    Tensor own = all.narrow(1, first, length);
    if (length % scan.chunk == 0)
      view(own).copy_(values);
    else
      scan.splitHeads(own, 2).copy_(values.permute({1, 0, 4, 2, 3, 5})
                                        .flatten(1, 2)
                                        .narrow(1, 0, length));
  }

  Tensor viewStates(const Tensor &states) const {
    return scan.splitHeads(states.narrow(1, first / scan.chunk, chunks), 2)
        .transpose(0, 1);
  }

  /// The decays with these logarithms, which it may overwrite.
  Tensor fade(const Tensor &logarithms) const {
    Tensor decays =
        logarithms.to(value.scalar_type()).clamp_min_(kFaded).exp_();
    return at::threshold_(decays, std::exp(kFaded + 1), 0);
  }

  Tensor score(const Tensor &lhs, const Tensor &rhs) const {
    if (!isPerKey)
      return lhs.matmul(rhs.mT()) * pairs;
    return (pairs * rhs.unsqueeze(-3)).mul_(lhs.unsqueeze(-2)).sum(-1);
  }

  static Tensor sumHeads(const Tensor &tensor) {
    return tensor.size(3) == 1 ? tensor : tensor.sum(3, true);
  }

  Tensor sumKeys(const Tensor &tensor) const {
    return isPerKey ? tensor : tensor.sum(-1, true);
  }

  /// For `scores = score(lhs, key)`.
  void addScoreGrads(const Tensor &grad, const Tensor &scores,
                     const Tensor &lhs, const Tensor &lhsGrad,
                     const Tensor &keyGrad, const Tensor &sumsGrad) const {
    if (isPerKey) {
      Tensor weights = grad.unsqueeze(-1) * pairs;
      Tensor left = (weights * key.unsqueeze(-3)).sum(-2);
      Tensor right = weights.mul_(lhs.unsqueeze(-2)).sum(-3);
      sumsGrad.addcmul_(lhs, left).addcmul_(key, right, -1);
      lhsGrad.add_(sumHeads(left));
      keyGrad.add_(sumHeads(right));
      return;
    }
    Tensor weights = sumHeads(grad * pairs);
    lhsGrad.add_(weights.matmul(key));
    keyGrad.add_(weights.mT().matmul(lhs));
    // The diagonal would cancel, but for a rounding error that can be far
    // larger than the rest.
    Tensor terms = (grad * scores).tril_(-1);
    sumsGrad.add_((terms.sum(-1) - terms.sum(-2)).unsqueeze(-1));
  }

  const Scan &scan;
  int64_t first, length, chunks;
  Tensor query, key, value, beta;
  bool isPerKey;
  /// Decays: D, and those from the start, to the end, and over all of a chunk.
  Tensor pairs, fromStart, toEnd, kept;
  /// q', k' and k".
  Tensor readers, erasers, writers;
  /// score(q, k), score(k, k), and the inverse above.
  Tensor attention, overlaps, inverse;
};

void runForward(at::TensorList operands, int64_t chunk,
                at::TensorList results) {
  Scan scan(operands, chunk);
  Tensor state = operands[4];
  scan.expect(state, scan.stateShape);
  scan.expect(results[0], scan.value.sizes());
  scan.expect(results[1], scan.stateShape);
  scan.expect(results[2], scan.statesShape);
  if (state.numel() == 0) {
    results[0].zero_();
    return;
  }
  state = scan.splitHeads(state, 1);
  for (int64_t first = 0; first < scan.tokens; first += scan.spanTokens)
    state = Span(scan, first).forward(state, results[0], results[2]);
  scan.splitHeads(results[1], 1).copy_(state);
}

void runBackward(at::TensorList operands, int64_t chunk, at::TensorList grads) {
  Scan scan(operands.slice(2), chunk);
  Tensor stateGrad = operands[1];
  scan.expect(operands[0], scan.value.sizes());
  scan.expect(stateGrad, scan.stateShape);
  scan.expect(operands[6], scan.statesShape);
  for (size_t index = 0; index < grads.size(); ++index)
    scan.expect(grads[index], operands[index == 4 ? 1 : index + 2].sizes());
  if (stateGrad.numel() == 0) {
    for (const Tensor &grad : grads)
      grad.zero_();
    return;
  }
  stateGrad = scan.splitHeads(stateGrad, 1);
  int64_t spans = (scan.tokens + scan.spanTokens - 1) / scan.spanTokens;
  while (spans-- > 0)
    stateGrad = Span(scan, spans * scan.spanTokens)
                    .backward(stateGrad, operands[0], operands[6], grads);
  scan.splitHeads(grads[4], 1).copy_(stateGrad);
}

void checkCount(const Tensors &operands, size_t least) {
  if (operands.size() != least && operands.size() != least + 1)
    fail("a scan cannot take ", operands.size(), " operands");
}

} // namespace

void runScan(const TensorTask &task) {
  Tensors operands, results;
  for (size_t index = 0; index < task.inputs.size(); ++index)
    operands.push_back(task.getInput(index));
  for (size_t index = 0; index < task.outputs.size(); ++index)
    results.push_back(task.getOutput(index));
  const proto::Scan &action = task.instruction.scan();
  (action.backward() ? runBackward : runForward)(operands, action.chunk(),
                                                 results);
}

Tensors computeScan(const Tensors &operands, int64_t chunk) {
  checkCount(operands, 5);
  Scan scan(operands, chunk);
  at::TensorOptions options = scan.value.options();
  Tensors results{at::empty(scan.value.sizes(), options),
                  at::empty(scan.stateShape, options),
                  at::empty(scan.statesShape, options)};
  runForward(operands, chunk, results);
  return results;
}

Tensors computeScanGrad(const Tensors &operands, int64_t chunk) {
  checkCount(operands, 7);
  Tensors grads;
  for (size_t index = 2; index < operands.size(); ++index) {
    const Tensor &like = operands[index == 6 ? 1 : index];
    grads.push_back(at::empty(like.sizes(), like.options()));
  }
  runBackward(operands, chunk, grads);
  return grads;
}

} // namespace dsx
