// Moves data with Gloo's sends and receives. Its own collectives would not say
// which peer is missing, add in an order of their own, and lack some types.

#include "runtime/transport/GlooLink.h"

#include "runtime/transport/Sum.h"

#include <ATen/ops/from_blob.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <algorithm>
#include <chrono>
#include <vector>

using namespace std::chrono_literals;

namespace dsx {
namespace {

/// Bounds the memory for the peers' terms of a sum.
constexpr int64_t kStagingBytes = int64_t{8} << 20;
constexpr int kDataTag = 0;
constexpr int kUnusedTag = 1;

class GlooLink final : public Link {
public:
  explicit GlooLink(c10::intrusive_ptr<c10d::Backend> backend)
      : Link(backend->getRank(), backend->getSize()),
        group(std::move(backend)) {}

  void gather(const std::byte *piece, std::byte *whole, const Shares &shares,
              Watch &watch) override {
    std::vector<Posting> postings;
    for (int peer : getPeers()) {
      shares.forEachRun(peer, 0, shares.getBytes(peer), [&](Shares::Run run) {
        post(postings, &c10d::Backend::recv, peer, whole + run.inWhole,
             run.bytes);
      });
      shares.forEachRun(rank, 0, shares.getBytes(rank), [&](Shares::Run run) {
        post(postings, &c10d::Backend::send, peer,
             piece ? piece + run.inPart : whole + run.inWhole, run.bytes);
      });
    }
    if (piece)
      shares.forEachRun(rank, 0, shares.getBytes(rank), [&](Shares::Run run) {
        std::copy_n(piece + run.inPart, run.bytes, whole + run.inWhole);
      });
    await(postings, watch);
  }

  void reduce(const std::byte *whole, std::byte *piece, const Shares &shares,
              const Summation &how, Watch &watch) override {
    int64_t longest = shares.getLongest();
    int64_t part = std::min(longest, kStagingBytes / ranks / 64 * 64);
    if (std::ssize(staging) < part * ranks)
      staging.resize(part * ranks);
    auto getStaged = [&](int peer, Shares::Run run) {
      return staging.data() + peer * part + run.inPart;
    };
    std::vector<const std::byte *> terms(ranks);
    for (int64_t done = 0; done < longest; done += part) {
      std::vector<Posting> postings;
      for (int peer : getPeers()) {
        shares.forEachRun(rank, done, part, [&](Shares::Run run) {
          post(postings, &c10d::Backend::recv, peer, getStaged(peer, run),
               run.bytes);
        });
        shares.forEachRun(peer, done, part, [&](Shares::Run run) {
          post(postings, &c10d::Backend::send, peer, whole + run.inWhole,
               run.bytes);
        });
      }
      await(postings, watch);
      shares.forEachRun(rank, done, part, [&](Shares::Run run) {
        for (int peer = 0; peer < ranks; ++peer)
          terms[peer] =
              peer == rank ? whole + run.inWhole : getStaged(peer, run);
        addTerms(how, terms, piece + done + run.inPart, run.bytes);
      });
    }
  }

  void exchange(std::span<const Message> messages, Watch &watch) override {
    std::vector<Posting> postings;
    for (const auto &[kind, peer, data, bytes] : messages)
      post(postings,
           kind == Message::Kind::Send ? &c10d::Backend::send
                                       : &c10d::Backend::recv,
           peer, data, bytes);
    await(postings, watch);
  }

  /// Gloo has no call for this, but a receive that times out makes it drop all
  /// connections, which wakes whoever waits at either end.
  void close(const std::string &reason) override {
    std::vector<at::Tensor> unused{at::empty({1}, at::kByte)};
    for (int peer : getPeers()) {
      try {
        group->recv(unused, peer, kUnusedTag)->wait(1ms);
      } catch (const std::exception &) {
        continue;
      }
    }
  }

  std::string findCloseReason() const override { return {}; }

private:
  struct Posting {
    int peer;
    /// Null if the connection was already down.
    c10::intrusive_ptr<c10d::Work> work;
  };

  /// Each rank starts with its neighbour, so that none is everybody's first.
  std::vector<int> getPeers() const {
    std::vector<int> peers;
    for (int step = 1; step < ranks; ++step)
      peers.push_back((rank + step) % ranks);
    return peers;
  }

  void post(std::vector<Posting> &postings,
            decltype(&c10d::Backend::send) direction, int peer,
            const std::byte *data, int64_t bytes) {
    if (bytes == 0)
      return;
    std::vector<at::Tensor> tensors{
        at::from_blob(const_cast<std::byte *>(data), {bytes}, at::kByte)};
    try {
      postings.push_back({peer, (*group.*direction)(tensors, peer, kDataTag)});
    } catch (const std::exception &) {
      postings.push_back({peer, nullptr});
    }
  }

  /// Serves the peers that are left before it gives up, so that they all blame
  /// the one that went first.
  static void await(const std::vector<Posting> &postings, Watch &watch) {
    // The transport keeps the time; Gloo's own limit must not come first.
    constexpr auto kForever = 24h * 365;
    int lost = -1;
    for (const Posting &posting : postings) {
      watch.awaited = posting.peer;
      bool arrived = false;
      try {
        arrived = posting.work && posting.work->wait(kForever);
      } catch (const std::exception &) {
        arrived = false;
      }
      if (!arrived && lost < 0)
        lost = posting.peer;
    }
    if (lost >= 0)
      throw PeerLost(lost);
  }

  c10::intrusive_ptr<c10d::Backend> group;
  std::vector<std::byte> staging;
};

} // namespace

std::unique_ptr<Link> makeGlooLink(c10::intrusive_ptr<c10d::Backend> group) {
  return std::make_unique<GlooLink>(std::move(group));
}

} // namespace dsx
