// Collectives run as rings. One that leaves a host uses the network cards of
// all its ranks there.

#include "planner/Cluster.h"

#include "runtime/program/Sizes.h"

#include <cmath>

namespace dsx {

CommCost &CommCost::operator+=(const CommCost &other) {
  seconds += other.seconds;
  taken += other.taken;
  bytesSent += other.bytesSent;
  return *this;
}

proto::Rates Cluster::getRates() const {
  proto::Rates rates;
  rates.set_fp32(peak[0] * efficiency.matmul);
  rates.set_half(peak[1] * efficiency.matmul);
  rates.set_attention(efficiency.attention / efficiency.matmul);
  rates.set_memory(memoryBandwidth * efficiency.memory);
  rates.set_op_overhead(opOverhead);
  rates.set_ranks_per_host(hostRanks);
  for (auto [from, to] : {std::pair{hostLink, rates.mutable_link()},
                          {network, rates.mutable_network()}})
    if (from.bandwidth > 0) {
      to->set_bandwidth(from.bandwidth);
      to->set_latency(from.latency);
    }
  return rates;
}

double Cluster::time(const OpCost &cost) const {
  bool attends = cost.kind == OpCost::Kind::Attention;
  double share = attends                                  ? efficiency.attention
                 : cost.operands == OpCost::Operands::Fp8 ? efficiency.fp8
                                                          : efficiency.matmul;
  double arithmetic =
      cost.flops > 0
          ? cost.flops / (peak[static_cast<size_t>(cost.operands)] * share) *
                (1 + (attends ? halfLength : halfSide) * cost.thinness)
          : 0;
  double bandwidth = cost.bytes < cacheBytes ? cacheBandwidth : memoryBandwidth;
  return opOverhead +
         std::max(arithmetic, cost.bytes / (bandwidth * efficiency.memory));
}

CommGroup Cluster::along(int64_t stride, int64_t count) const {
  if (ranks <= hostRanks)
    return {count, count};
  int64_t inHost = std::clamp<int64_t>(hostRanks / stride, 1, count);
  // Otherwise a host ends in the middle of some of the groups.
  bool isAligned = hostRanks % (stride * inHost) == 0;
  return {count, isAligned ? inHost : std::max<int64_t>(inHost / 2, 1)};
}

CommGroup Cluster::findCommGroup(const proto::Interface &interface,
                                 int axis) const {
  const proto::MeshAxis &entry = interface.mesh(axis);
  int64_t count = entry.ranks();
  if (entry.host_ranks())
    return {count, entry.across_hosts() ? 1 : count};
  if (!entry.among().empty()) {
    auto [low, high] = std::ranges::minmax(entry.among());
    int64_t stride = ranks / interface.mesh(0).ranks();
    bool together = low * stride / hostRanks == high * stride / hostRanks;
    return {count, together ? count : 1};
  }
  if (!entry.parts().empty()) {
    CommGroup joint{count, 1};
    for (int part : entry.parts())
      joint.inHost *= findCommGroup(interface, part).inHost;
    return joint;
  }
  return along(getStride(interface, axis), count);
}

const Cluster::Connection &Cluster::getSlowest(CommGroup group) const {
  return group.inHost < group.ranks ? network : hostLink;
}

CommCost Cluster::time(proto::Collective::Kind kind, CommGroup group,
                       double bytes) const {
  using proto::Collective;
  if (group.ranks < 2)
    return {};
  auto count = static_cast<double>(group.ranks);
  auto inHost = static_cast<double>(group.inHost);
  double hosts = std::ceil(count / inHost);
  double sent = bytes * findShareSent(kind, group.ranks);
  // What goes over each link, and how many hops are in series, between hosts
  // and within them. A ring passes through every host.
  double near = sent, far = sent / inHost;
  double hops = hosts - 1, nearHops = count - hosts;
  if (kind == Collective::ALL_REDUCE) {
    // As a tree of hosts, with a chain in each.
    hops = 2 * std::ceil(std::log2(hosts));
    nearHops = 2 * (inHost - 1);
  } else if (kind == Collective::ALL_TO_ALL) {
    near = bytes * (inHost - 1) / count;
    far = sent - near;
    hops = 1;
    nearHops = 0;
  } else if (kind == Collective::SEND_NEXT || kind == Collective::BROADCAST) {
    far = sent;
    hops = 1;
    nearHops = 0;
  }
  double wire = 0, latency = 0;
  if (inHost > 1) {
    wire = near / hostLink.bandwidth;
    latency = hostLink.latency + nearHops * hostHop;
  }
  if (hosts > 1) {
    wire = std::max(wire, far / network.bandwidth);
    latency += hops * network.latency;
  }
  double lost = 1 - getSlowest(group).overlap;
  return {latency + wire, lost * (latency + wire), sent};
}

} // namespace dsx
