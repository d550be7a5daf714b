// Counts stay on the device: libtorch sorts and searches there, and its grouped
// matmul takes the ends of the groups as a tensor.

#include "runtime/cuda/DeviceExperts.h"

#include "runtime/libtorch/InPlace.h"
#include "runtime/program/GroupedMatmul.h"

#include <ATen/ops/_assert_async.h>
#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>

namespace dsx {
namespace {

void route(const TensorTask &task) {
  at::Tensor experts = task.getInput(0);
  auto [sorted, order] = experts.sort(/*stable=*/std::optional(true), 0);
  // Where each expert's rows start, then the dropped ones, and then any others.
  int64_t count = task.outputs[1].view->elements;
  at::Tensor starts =
      at::searchsorted(sorted, at::arange(count + 2, experts.options()));
  at::_assert_async(starts[count + 1].sub(starts[0]).eq(experts.numel()),
                    "a token goes to an expert that is not there");
  task.store(0, order);
  task.store(1, starts.narrow(0, 0, count + 1).diff());
}

void measure(const TensorTask &task) {
  at::Tensor counts = task.getInput(0);
  at::Tensor places =
      at::arange(task.outputs[0].view->elements, counts.options());
  task.store(0, at::searchsorted(counts.flatten().cumsum(0), places,
                                 /*out_int32=*/false, /*right=*/true)
                    .remainder_(std::max<int64_t>(counts.size(-1), 1)));
}

/// The kernel copies tiles whose lines start on 16 bytes. A line runs along the
/// dimension `along`, and the others step from line to line.
bool hasLines(const at::Tensor &tensor, int64_t along) {
  auto isAligned = [](auto bytes) { return bytes % 16 == 0; };
  bool fits = tensor.stride(along) == 1 &&
              isAligned(reinterpret_cast<uintptr_t>(tensor.const_data_ptr()));
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    fits &= dim == along
                ? isAligned(tensor.size(dim) * tensor.element_size())
                : isAligned(tensor.stride(dim) * tensor.element_size()) &&
                      tensor.stride(dim) >= tensor.size(along);
  return fits;
}

bool multiplyGroups(const TensorTask &task, std::string_view chip) {
  auto [rows, weights, results, counts, ofWeights] = readGroupedMatmul(task);
  if (rows.scalar_type() != at::kBFloat16 || weights.numel() == 0 ||
      !hasGroupedMatmul(chip, counts.numel(), rows.size(1), results.size(1)))
    return false;
  at::Tensor output = ofWeights ? weights : results;
  if (rows.size(0) == 0) {
    output.zero_();
    return true;
  }
  // Groups of any size are allowed only across the lines.
  if (!hasLines(rows, 1) ||
      !(ofWeights ? hasLines(results, 1)
                  : hasLines(weights, 1) || hasLines(weights, 2)))
    return false;
  at::Tensor ends = counts.cumsum(0, at::kInt);
  auto multiply = [&] {
    if (!ofWeights)
      return at::_grouped_mm(rows, weights, ends);
    return output.stride(1) == 1 ? at::_grouped_mm(results.t(), rows, ends).mT()
                                 : at::_grouped_mm(rows.t(), results, ends);
  };
  storeResult(output,
              computeInto(output, [&] { return std::vector{multiply()}; })[0]);
  // The kernel promises nothing for dropped rows, or for an idle expert.
  output.masked_fill_(
      ofWeights
          ? counts.eq(0).view({-1, 1, 1})
          : at::arange(rows.size(0), ends.options()).ge(ends[-1]).view({-1, 1}),
      0);
  return true;
}

} // namespace

bool runDeviceExperts(const TensorTask &task, std::string_view chip) {
  switch (task.instruction.experts().kind()) {
  case proto::Experts::ROUTE:
    route(task);
    return true;
  case proto::Experts::MEASURE:
    measure(task);
    return true;
  case proto::Experts::COMBINE:
    return false;
  default:
    return multiplyGroups(task, chip);
  }
}

} // namespace dsx
