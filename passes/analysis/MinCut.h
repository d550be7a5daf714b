// The minimum cut of a flow network, by Dinic's algorithm.

#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

namespace dsx {

class FlowNetwork {
public:
  static constexpr size_t source = 0, sink = 1;
  static constexpr int64_t unlimited = std::numeric_limits<int64_t>::max() / 2;

  size_t addNode();
  void addEdge(size_t from, size_t to, int64_t capacity);

  /// For each node, whether it is on the sink's side of the minimum cut that
  /// lies nearest the sink. Some cut must be finite.
  std::vector<bool> findSinkSide();

private:
  /// Edges come in pairs: `index ^ 1` is the reverse of `index`.
  struct Edge {
    size_t to;
    int64_t room;
  };

  /// Each node's distance from the sink over edges with room, or -1.
  std::vector<int> measureDistances() const;
  /// Fills all shortest paths from the source to the sink.
  void pushFlow(const std::vector<int> &distances);

  std::vector<Edge> edges;
  std::vector<std::vector<size_t>> outgoing{2};
};

} // namespace dsx
