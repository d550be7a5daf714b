// Gloo's own collectives would not say which peer is missing, add in an order
// of their own, and lack some types.

#include "runtime/transport/GlooPostings.h"

#include <ATen/ops/from_blob.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <algorithm>

using namespace std::chrono_literals;

namespace dsx {

struct GlooPostings::Posting {
  bool endsWithin(std::chrono::milliseconds limit) const {
    try {
      return work && work->wait(limit);
    } catch (const std::exception &) {
      return false;
    }
  }

  int peer;
  /// Null if the connection was already down.
  c10::intrusive_ptr<c10d::Work> work;
};

GlooPostings::GlooPostings() = default;
GlooPostings::~GlooPostings() = default;

void GlooPostings::add(c10d::Backend &group, int place, Message message,
                       Tag tag) {
  if (message.bytes == 0)
    return;
  std::vector<at::Tensor> tensors{
      at::from_blob(message.data, {message.bytes}, at::kByte)};
  auto post = message.kind == Message::Kind::Send ? &c10d::Backend::send
                                                  : &c10d::Backend::recv;
  try {
    postings.push_back(
        {message.peer, (group.*post)(tensors, place, static_cast<int>(tag))});
  } catch (const std::exception &) {
    postings.push_back({message.peer, nullptr});
  }
}

void GlooPostings::await(Watch &watch) {
  // The transport keeps the time; Gloo's own limit must not come first.
  constexpr auto kForever = 24h * 365;
  int lost = -1;
  for (const Posting &posting : std::exchange(postings, {})) {
    watch.awaited = posting.peer;
    if (!posting.endsWithin(kForever) && lost < 0)
      lost = posting.peer;
  }
  if (lost >= 0)
    throw PeerLost(lost);
}

bool GlooPostings::awaitOrHangUp(std::chrono::milliseconds limit) {
  return std::ranges::all_of(
      std::exchange(postings, {}),
      [&](const Posting &posting) { return posting.endsWithin(limit); });
}

void hangUp(c10d::Backend &group, int place, std::chrono::milliseconds linger) {
  std::byte unused{};
  GlooPostings never;
  never.add(group, place, {Message::Kind::Receive, place, &unused, 1},
            GlooPostings::Tag::Unused);
  never.awaitOrHangUp(linger);
}

} // namespace dsx
