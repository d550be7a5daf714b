// Each collective goes up the tree and down again. A subtree is a run of ranks,
// so its pieces are one message, and its lower levels stay within a host.

#include "runtime/transport/TreeLink.h"

#include "runtime/program/Error.h"
#include "runtime/transport/GlooPostings.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <algorithm>
#include <array>
#include <mutex>

using namespace std::chrono_literals;

namespace dsx {
namespace {

constexpr int kFanOut = 4;

/// The ranks from `root` up to `end`.
struct Subtree {
  std::vector<Subtree> listChildren() const {
    std::vector<Subtree> children;
    int width = (end - root - 1 + kFanOut - 1) / kFanOut;
    for (int first = root + 1; first < end; first += width)
      children.push_back({first, std::min(first + width, end), root});
    return children;
  }

  int root, end;
  int parent = -1;
};

Subtree findSubtree(int rank, int ranks) {
  if (rank < 0 || rank >= ranks)
    fail("there is no rank ", rank, " among ", ranks, " members");
  Subtree tree{0, ranks};
  while (tree.root != rank) {
    std::vector<Subtree> children = tree.listChildren();
    tree = *std::ranges::upper_bound(children, rank, {}, &Subtree::end);
  }
  return tree;
}

class TreeLink final : public Link {
public:
  TreeLink(int rank, int ranks, const TreeEdges &groups)
      : Link(rank, ranks), own(findSubtree(rank, ranks)),
        children(own.listChildren()) {
    for (int peer : listTreeNeighbours(rank, ranks)) {
      Edge &edge = edges[peer];
      edge.group = groups.at(peer);
      edge.place = 1 - edge.group->getRank();
      postNotice(edge.listening, Message::Kind::Receive, peer, edge.heard);
    }
  }

  void gather(const std::byte *piece, std::byte *whole, const Shares &shares,
              Watch &watch) override {
    const std::vector<int64_t> &bounds = getBounds(shares);
    if (piece)
      std::copy_n(piece, shares.getWidth(rank), whole + bounds[rank]);
    auto getPieces = [&](Subtree tree) {
      return Bytes(whole + bounds[tree.root], whole + bounds[tree.end]);
    };
    withChildren(Message::Kind::Receive, getPieces, watch);
    finish(getPieces(own), Bytes(whole, bounds.back()), watch);
  }

  void allReduce(const std::byte *input, std::byte *output,
                 const Shares &shares, const Summation &how,
                 Watch &watch) override {
    int64_t bytes = getBounds(shares).back();
    std::vector<std::byte> staging(children.size() * bytes);
    std::vector<const std::byte *> terms{input};
    withChildren(
        Message::Kind::Receive,
        [&](Subtree) {
          Bytes term =
              Bytes(staging).subspan((terms.size() - 1) * bytes, bytes);
          terms.push_back(term.data());
          return term;
        },
        watch);
    addTerms(how, terms, output, bytes);
    finish(Bytes(output, bytes), Bytes(output, bytes), watch);
  }

  void reduce(const std::byte *whole, std::byte *piece, const Shares &shares,
              const Summation &how, Watch &watch) override {
    std::vector<std::byte> sum(getBounds(shares).back());
    allReduce(whole, sum.data(), shares, {how.type}, watch);
    const std::byte *part = sum.data() + shares.bounds[rank];
    addTerms(how, {&part, 1}, piece, shares.getWidth(rank));
  }

  void exchange(std::span<const Message>, Watch &) override {
    fail("a tree carries no messages");
  }

  /// Only its neighbours see a rank go, so each tells its own why it follows.
  void close(const std::string &given) override {
    Notice notice{};
    std::string first = findCloseReason();
    (first.empty() ? given : first).copy(notice.data(), notice.size() - 1);
    GlooPostings notices;
    for (const auto &[peer, edge] : edges)
      postNotice(notices, Message::Kind::Send, peer, notice);
    // Hanging up resets the connection, so the notices get a moment to be read.
    std::chrono::milliseconds linger = 50ms;
    for (const auto &[peer, edge] : edges)
      hangUp(*edge.group, edge.place,
             edge.isLost ? 1ms : std::exchange(linger, 1ms));
  }

  std::string findCloseReason() const override {
    std::scoped_lock lock(mutex);
    return reason;
  }

private:
  using Bytes = std::span<std::byte>;
  using Notice = std::array<char, 1024>;

  struct Edge {
    c10::intrusive_ptr<c10d::Backend> group;
    /// The neighbour's rank in that.
    int place = 0;
    Notice heard{};
    GlooPostings listening;
    std::atomic<bool> isLost = false;
  };

  static const std::vector<int64_t> &getBounds(const Shares &shares) {
    if (shares.rows != 1)
      fail("a tree shares out no rows");
    return shares.bounds;
  }

  void post(GlooPostings &postings, Message::Kind kind, int peer, Bytes bytes,
            GlooPostings::Tag tag = GlooPostings::Tag::Data) {
    const Edge &edge = edges.at(peer);
    postings.add(*edge.group, edge.place,
                 {kind, peer, bytes.data(), std::ssize(bytes)}, tag);
  }

  void postNotice(GlooPostings &postings, Message::Kind kind, int peer,
                  Notice &notice) {
    post(postings, kind, peer, std::as_writable_bytes(std::span(notice)),
         GlooPostings::Tag::Notice);
  }

  void await(GlooPostings &postings, Watch &watch) {
    try {
      postings.await(watch);
    } catch (const PeerLost &lost) {
      Edge &edge = edges.at(lost.peer);
      edge.isLost = true;
      if (edge.listening.awaitOrHangUp(1ms)) {
        std::scoped_lock lock(mutex);
        edge.heard.back() = 0;
        reason = edge.heard.data();
      }
      throw;
    }
  }

  template <typename GetBytes>
  void withChildren(Message::Kind kind, GetBytes getBytes, Watch &watch) {
    GlooPostings postings;
    for (Subtree child : children)
      post(postings, kind, child.root, getBytes(child));
    await(postings, watch);
  }

  /// Hands the subtree's part up, and the root's result down.
  void finish(Bytes part, Bytes result, Watch &watch) {
    if (rank > 0) {
      // The parent sends nothing before it has the part, which may overlap.
      GlooPostings postings;
      post(postings, Message::Kind::Send, own.parent, part);
      post(postings, Message::Kind::Receive, own.parent, result);
      await(postings, watch);
    }
    withChildren(Message::Kind::Send, [&](Subtree) { return result; }, watch);
  }

  Subtree own;
  std::vector<Subtree> children;
  std::map<int, Edge> edges;
  mutable std::mutex mutex;
  /// What a neighbour that has closed the link has said.
  std::string reason;
};

} // namespace

std::vector<int> listTreeNeighbours(int rank, int ranks) {
  Subtree own = findSubtree(rank, ranks);
  std::vector<int> neighbours(rank > 0 ? 1 : 0, own.parent);
  for (Subtree child : own.listChildren())
    neighbours.push_back(child.root);
  return neighbours;
}

std::unique_ptr<Link> makeTreeLink(int rank, int ranks,
                                   const TreeEdges &edges) {
  return std::make_unique<TreeLink>(rank, ranks, edges);
}

} // namespace dsx
