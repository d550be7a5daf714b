// Imitates what the link relies on in Gloo: messages arrive in order, and a
// wait that times out drops all of the rank's connections.

#include "test/runtime/LoopbackGroup.h"

#include "runtime/transport/GlooLink.h"
#include "runtime/transport/TreeLink.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <condition_variable>
#include <deque>
#include <map>
#include <set>

namespace dsx {
namespace {

struct Network {
  std::mutex mutex;
  std::condition_variable changed;
  /// By sender, receiver and tag.
  std::map<std::array<int, 3>, std::deque<at::Tensor>> messages;
  std::set<int> down;
};

class Receipt final : public c10d::Work {
public:
  explicit Receipt(std::function<void(std::chrono::milliseconds)> finish)
      : finishWithin(std::move(finish)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    finishWithin(timeout);
    return true;
  }

private:
  std::function<void(std::chrono::milliseconds)> finishWithin;
};

class LoopbackGroup final : public c10d::Backend {
public:
  LoopbackGroup(int rank, int ranks, std::shared_ptr<Network> network)
      : Backend(rank, ranks), network(std::move(network)) {}

  c10::intrusive_ptr<c10d::Work> send(std::vector<at::Tensor> &tensors,
                                      int peer, int tag) override {
    std::scoped_lock lock(network->mutex);
    network->messages[{getRank(), peer, tag}].push_back(tensors[0].clone());
    network->changed.notify_all();
    return c10::make_intrusive<Receipt>([](auto) {});
  }

  c10::intrusive_ptr<c10d::Work> recv(std::vector<at::Tensor> &tensors,
                                      int peer, int tag) override {
    return c10::make_intrusive<Receipt>(
        [this, peer, tag, target = tensors[0]](auto timeout) {
          std::unique_lock lock(network->mutex);
          auto &queue = network->messages[{peer, getRank(), tag}];
          if (!network->changed.wait_for(lock, timeout, [&] {
                return !queue.empty() || network->down.contains(peer) ||
                       network->down.contains(getRank());
              }))
            network->down.insert(getRank());
          network->changed.notify_all();
          TORCH_CHECK(!queue.empty(), "connection closed");
          TORCH_CHECK(queue.front().numel() == target.numel(), "wrong size");
          target.copy_(queue.front());
          queue.pop_front();
        });
  }

private:
  std::shared_ptr<Network> network;
};

} // namespace

std::vector<std::unique_ptr<Link>> makeLoopbackGlooLinks(int ranks) {
  auto network = std::make_shared<Network>();
  std::vector<std::unique_ptr<Link>> links;
  links.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    links.push_back(
        makeGlooLink(c10::make_intrusive<LoopbackGroup>(rank, ranks, network)));
  return links;
}

std::vector<std::unique_ptr<Link>> makeLoopbackTreeLinks(int ranks) {
  std::vector<TreeEdges> edges(ranks);
  for (int child = 1; child < ranks; ++child) {
    int parent = listTreeNeighbours(child, ranks).front();
    auto network = std::make_shared<Network>();
    edges[parent][child] = c10::make_intrusive<LoopbackGroup>(0, 2, network);
    edges[child][parent] = c10::make_intrusive<LoopbackGroup>(1, 2, network);
  }
  std::vector<std::unique_ptr<Link>> links;
  links.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    links.push_back(makeTreeLink(rank, ranks, edges[rank]));
  return links;
}

} // namespace dsx
