// Counts are read on the host, and each expert's matmul is a call of its own.

#include "runtime/libtorch/Actions.h"
#include "runtime/program/Error.h"
#include "runtime/program/Sizes.h"

#include <numeric>

namespace dsx {
namespace {

void storeNumbers(const TensorTask &task, size_t output,
                  const std::vector<int64_t> &numbers) {
  task.store(output, upload(numbers, task.getInput(0)));
}

/// A counting sort, which is stable.
void route(const TensorTask &task) {
  std::vector<int64_t> experts = readCounts(task.getInput(0));
  int64_t dropped = task.outputs[1].view->elements;
  std::vector<int64_t> counts(dropped + 1), order(experts.size());
  for (int64_t expert : experts) {
    if (expert > dropped)
      fail("a token goes to expert ", expert, ", but there are ", dropped);
    ++counts[expert];
  }
  std::vector<int64_t> next(counts.size());
  std::exclusive_scan(counts.begin(), counts.end(), next.begin(), int64_t{0});
  for (int64_t row = 0; row < std::ssize(experts); ++row)
    order[next[experts[row]]++] = row;
  counts.pop_back();
  storeNumbers(task, 0, order);
  storeNumbers(task, 1, counts);
}

void measure(const TensorTask &task) {
  at::Tensor given = task.getInput(0);
  std::vector<int64_t> counts = readCounts(given), experts;
  for (int64_t index = 0; index < std::ssize(counts); ++index)
    experts.insert(experts.end(), counts[index], index % given.size(-1));
  storeNumbers(task, 0, experts);
}

void multiplyGroups(const TensorTask &task,
                    const std::function<void(Matmul)> &multiply) {
  auto [rows, weights, results, given, ofWeights] = readGroupedMatmul(task);
  std::vector<int64_t> counts = readCounts(given);
  int64_t total =
      std::accumulate(counts.begin(), counts.end(), int64_t{0}, addSizes);
  if (total > rows.size(0))
    fail("cannot multiply ", total, " of the rows ", rows.sizes());
  int64_t start = 0;
  for (int64_t expert = 0; expert < std::ssize(counts); ++expert) {
    at::Tensor from = rows.narrow(0, start, counts[expert]);
    at::Tensor to = results.narrow(0, start, counts[expert]);
    start += counts[expert];
    if (from.numel() == 0 || to.numel() == 0)
      (ofWeights ? weights[expert] : to).zero_();
    else if (ofWeights)
      multiply({from.t(), to, {}, weights[expert]});
    else
      multiply({from, weights[expert], {}, to});
  }
  if (!ofWeights)
    results.slice(0, total).zero_();
}

} // namespace

std::vector<int64_t> readCounts(const at::Tensor &counts) {
  if (counts.scalar_type() != at::kLong)
    fail("counts must be i64, not ", counts.scalar_type());
  at::Tensor here = counts.cpu().contiguous();
  std::span numbers = viewIntegers(here);
  for (int64_t number : numbers)
    if (number < 0)
      fail("a count or the index of an expert is negative: ", number);
  return {numbers.begin(), numbers.end()};
}

GroupedMatmul readGroupedMatmul(const TensorTask &task) {
  bool ofWeights =
      task.instruction.experts().kind() == proto::Experts::GROUPED_MATMUL_GRAD;
  at::Tensor rows = task.getInput(0), counts = task.getInput(2);
  at::Tensor weights = ofWeights ? task.getOutput(0) : task.getInput(1);
  at::Tensor results = ofWeights ? task.getInput(1) : task.getOutput(0);
  if (rows.dim() != 2 || results.dim() != 2 || counts.dim() != 1 ||
      rows.size(0) != results.size(0) ||
      weights.sizes() !=
          at::IntArrayRef{counts.numel(), rows.size(1), results.size(1)})
    fail("cannot multiply the rows ", rows.sizes(), " in ", counts.numel(),
         " groups by ", weights.sizes(), " into ", results.sizes());
  return {rows, weights, results, counts, ofWeights};
}

void runHostExperts(const TensorTask &task,
                    const std::function<void(Matmul)> &multiply) {
  proto::Experts::Kind kind = task.instruction.experts().kind();
  if (kind == proto::Experts::ROUTE)
    route(task);
  else if (kind == proto::Experts::MEASURE)
    measure(task);
  else if (kind == proto::Experts::COMBINE)
    task.getOutput(0).index_copy_(0, task.getInput(1), task.getInput(0));
  else
    multiplyGroups(task, multiply);
}

} // namespace dsx
