// Cuts an exchange's operands into the parts of its peers.

#include "runtime/executor/Exchange.h"

#include "runtime/program/Error.h"
#include "runtime/program/Sizes.h"

namespace dsx {
namespace {

int64_t countBytes(const Operand &operand) {
  return operand.view->end - operand.view->begin;
}

/// Rank r's part is the bytes from entry r to entry r + 1.
std::vector<int64_t> findParts(const Operand &tensor, const Operand *counts,
                               int ranks, std::span<const int64_t> numbers) {
  std::vector<int64_t> bounds(ranks + 1);
  if (!counts) {
    for (int rank = 0; rank <= ranks; ++rank)
      bounds[rank] = countBytes(tensor) / ranks * rank;
    return bounds;
  }
  const std::vector<int64_t> &shape = counts->view->sizes;
  if (tensor.view->sizes.size() != 2 || shape.size() != 2 || shape[0] != ranks)
    fail("an uneven all_to_all needs rows, and counts for ", ranks, " ranks");
  int64_t rowBytes =
      multiplySizes(tensor.view->sizes[1], getElementBytes(tensor.view->type));
  for (int rank = 0; rank < ranks; ++rank) {
    int64_t rows = 0;
    for (int64_t number : numbers.subspan(rank * shape[1], shape[1]))
      rows = addSizes(rows, number);
    bounds[rank + 1] = addSizes(bounds[rank], multiplySizes(rows, rowBytes));
  }
  if (bounds.back() > countBytes(tensor))
    fail("an all_to_all counts ", bounds.back(), " bytes in a tensor of ",
         countBytes(tensor));
  return bounds;
}

} // namespace

std::vector<Message> prepareExchange(proto::Collective::Kind kind,
                                     std::span<const Operand> inputs,
                                     const Operand &output, int rank, int ranks,
                                     Backend &backend,
                                     const ReadInput &readInput) {
  using enum Message::Kind;
  const Operand &input = inputs[0];
  if (kind == proto::Collective::SEND_NEXT)
    return {
        {Send, (rank + 1) % ranks, input.data, countBytes(input)},
        {Receive, (rank + ranks - 1) % ranks, output.data, countBytes(output)}};
  auto cut = [&](const Operand &tensor, int counts) {
    return inputs.size() == 3
               ? findParts(tensor, &inputs[counts], ranks, readInput(counts))
               : findParts(tensor, nullptr, ranks, {});
  };
  auto sent = cut(input, 1), received = cut(output, 2);
  int64_t kept = sent[rank + 1] - sent[rank];
  if (kept != received[rank + 1] - received[rank])
    fail("an all_to_all keeps ", kept, " bytes, but has room for ",
         received[rank + 1] - received[rank]);
  backend.copy(output.data + received[rank], input.data + sent[rank], kept);
  backend.copy(output.data + received.back(), nullptr,
               countBytes(output) - received.back());
  std::vector<Message> messages;
  for (int step = 1; step < ranks; ++step) {
    int to = (rank + step) % ranks, from = (rank + ranks - step) % ranks;
    messages.push_back({Receive, from, output.data + received[from],
                        received[from + 1] - received[from]});
    messages.push_back(
        {Send, to, input.data + sent[to], sent[to + 1] - sent[to]});
  }
  return messages;
}

} // namespace dsx
