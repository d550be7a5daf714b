// Each rank sends its pieces straight to all others.

#include "runtime/transport/GlooLink.h"

#include "runtime/transport/GlooPostings.h"
#include "runtime/transport/Sum.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <algorithm>
#include <chrono>
#include <vector>

using namespace std::chrono_literals;

namespace dsx {
namespace {

/// Bounds the memory for the peers' terms of a sum.
constexpr int64_t kStagingBytes = int64_t{8} << 20;

class GlooLink final : public Link {
public:
  explicit GlooLink(c10::intrusive_ptr<c10d::Backend> backend)
      : Link(backend->getRank(), backend->getSize()),
        group(std::move(backend)) {}

  void gather(const std::byte *piece, std::byte *whole, const Shares &shares,
              Watch &watch) override {
    GlooPostings postings;
    for (int peer : getPeers()) {
      shares.forEachRun(peer, 0, shares.getBytes(peer), [&](Shares::Run run) {
        post(postings, Message::Kind::Receive, peer, whole + run.inWhole,
             run.bytes);
      });
      shares.forEachRun(rank, 0, shares.getBytes(rank), [&](Shares::Run run) {
        post(postings, Message::Kind::Send, peer,
             piece ? piece + run.inPart : whole + run.inWhole, run.bytes);
      });
    }
    if (piece)
      shares.forEachRun(rank, 0, shares.getBytes(rank), [&](Shares::Run run) {
        std::copy_n(piece + run.inPart, run.bytes, whole + run.inWhole);
      });
    postings.await(watch);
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
      GlooPostings postings;
      for (int peer : getPeers()) {
        shares.forEachRun(rank, done, part, [&](Shares::Run run) {
          post(postings, Message::Kind::Receive, peer, getStaged(peer, run),
               run.bytes);
        });
        shares.forEachRun(peer, done, part, [&](Shares::Run run) {
          post(postings, Message::Kind::Send, peer, whole + run.inWhole,
               run.bytes);
        });
      }
      postings.await(watch);
      shares.forEachRun(rank, done, part, [&](Shares::Run run) {
        for (int peer = 0; peer < ranks; ++peer)
          terms[peer] =
              peer == rank ? whole + run.inWhole : getStaged(peer, run);
        addTerms(how, terms, piece + done + run.inPart, run.bytes);
      });
    }
  }

  void exchange(std::span<const Message> messages, Watch &watch) override {
    GlooPostings postings;
    for (const Message &message : messages)
      postings.add(*group, message.peer, message);
    postings.await(watch);
  }

  void close(const std::string &) override {
    for (int peer : getPeers())
      hangUp(*group, peer, 1ms);
  }

  std::string findCloseReason() const override { return {}; }

private:
  /// Each rank starts with its neighbour, so that none is everybody's first.
  std::vector<int> getPeers() const {
    std::vector<int> peers;
    for (int step = 1; step < ranks; ++step)
      peers.push_back((rank + step) % ranks);
    return peers;
  }

  void post(GlooPostings &postings, Message::Kind kind, int peer,
            const std::byte *data, int64_t bytes) {
    postings.add(*group, peer,
                 {kind, peer, const_cast<std::byte *>(data), bytes});
  }

  c10::intrusive_ptr<c10d::Backend> group;
  std::vector<std::byte> staging;
};

} // namespace

std::unique_ptr<Link> makeGlooLink(c10::intrusive_ptr<c10d::Backend> group) {
  return std::make_unique<GlooLink>(std::move(group));
}

} // namespace dsx
