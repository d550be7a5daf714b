// Dinic's algorithm, without recursion: paths are as long as a model is deep.

#include "passes/analysis/MinCut.h"

#include <algorithm>

namespace dsx {

size_t FlowNetwork::addNode() {
  outgoing.emplace_back();
  return outgoing.size() - 1;
}

void FlowNetwork::addEdge(size_t from, size_t to, int64_t capacity) {
  outgoing[from].push_back(edges.size());
  edges.push_back({to, capacity});
  outgoing[to].push_back(edges.size());
  edges.push_back({from, 0});
}

std::vector<int> FlowNetwork::measureDistances() const {
  std::vector<int> distances(outgoing.size(), -1);
  distances[sink] = 0;
  std::vector<size_t> queue{sink};
  for (size_t head = 0; head < queue.size(); ++head) {
    size_t node = queue[head];
    for (size_t index : outgoing[node]) {
      size_t from = edges[index].to;
      if (edges[index ^ 1].room == 0 || distances[from] >= 0)
        continue;
      distances[from] = distances[node] + 1;
      queue.push_back(from);
    }
  }
  return distances;
}

void FlowNetwork::pushFlow(const std::vector<int> &distances) {
  // For each node, the first of its edges that is not known to be a dead end.
  std::vector<size_t> next(outgoing.size(), 0);
  std::vector<size_t> path;
  while (true) {
    size_t node = path.empty() ? source : edges[path.back()].to;
    if (node == sink) {
      int64_t flow = unlimited;
      for (size_t index : path)
        flow = std::min(flow, edges[index].room);
      for (size_t index : path) {
        edges[index].room -= flow;
        edges[index ^ 1].room += flow;
      }
      path.clear();
    } else if (next[node] < outgoing[node].size()) {
      size_t index = outgoing[node][next[node]];
      if (edges[index].room > 0 &&
          distances[edges[index].to] == distances[node] - 1)
        path.push_back(index);
      else
        ++next[node];
    } else if (path.empty()) {
      return;
    } else {
      ++next[edges[path.back() ^ 1].to];
      path.pop_back();
    }
  }
}

std::vector<bool> FlowNetwork::findSinkSide() {
  std::vector<int> distances = measureDistances();
  while (distances[source] >= 0) {
    pushFlow(distances);
    distances = measureDistances();
  }
  std::vector<bool> sinkSide;
  sinkSide.reserve(distances.size());
  for (int distance : distances)
    sinkSide.push_back(distance >= 0);
  return sinkSide;
}

} // namespace dsx
