// Collectives run as rings. One that leaves a host uses the network cards of
// all its ranks there.

#include "planner/Cluster.h"

#include "runtime/program/Sizes.h"

#include <cmath>

namespace dsx {

Trip &Trip::operator+=(const Trip &other) {
  seconds += other.seconds;
  taken += other.taken;
  bytesSent += other.bytesSent;
  return *this;
}

Rates Cluster::getRates() const {
  Rates rates{.memory = memoryBandwidth * efficiency.memory,
              .overhead = opOverhead,
              .halfSide = halfSide,
              .halfLength = halfLength,
              .cache = cacheBandwidth * efficiency.memory,
              .cacheBytes = cacheBytes};
  for (size_t type = 0; type < peak.size(); ++type) {
    bool isFp8 = type == static_cast<size_t>(Effort::Operands::Fp8);
    rates.products[type] =
        peak[type] * (isFp8 ? efficiency.fp8 : efficiency.matmul);
    rates.attention[type] = peak[type] * efficiency.attention;
  }
  return rates;
}

Party Cluster::along(int64_t stride, int64_t count) const {
  if (ranks <= hostRanks)
    return {count, count};
  int64_t inHost = std::clamp<int64_t>(hostRanks / stride, 1, count);
  // Otherwise a host ends in the middle of some of the parties.
  bool isAligned = hostRanks % (stride * inHost) == 0;
  return {count, isAligned ? inHost : std::max<int64_t>(inHost / 2, 1)};
}

Party Cluster::findParty(const proto::Interface &interface, int axis) const {
  const proto::MeshAxis &entry = interface.mesh(axis);
  int64_t count = entry.ranks();
  if (size_t level = entry.name().find_first_of("%/");
      level != std::string::npos)
    return {count, entry.name()[level] == '%' ? count : 1};
  if (!entry.among().empty()) {
    auto [low, high] = std::ranges::minmax(entry.among());
    int64_t stride = ranks / interface.mesh(0).ranks();
    bool together = low * stride / hostRanks == high * stride / hostRanks;
    return {count, together ? count : 1};
  }
  if (!entry.parts().empty()) {
    Party joint{count, 1};
    for (int part : entry.parts())
      joint.inHost *= findParty(interface, part).inHost;
    return joint;
  }
  return along(getStride(interface, axis), count);
}

const Cluster::Connection &Cluster::getSlowest(Party party) const {
  return party.inHost < party.ranks ? network : hostLink;
}

Trip Cluster::time(proto::Collective::Kind kind, Party party,
                   double bytes) const {
  using proto::Collective;
  if (party.ranks < 2)
    return {};
  auto count = static_cast<double>(party.ranks);
  auto inHost = static_cast<double>(party.inHost);
  double hosts = std::ceil(count / inHost);
  double sent = bytes * (count - 1) / count;
  // What goes over each link, and how many hops between hosts are in series.
  double near = sent, far = sent / inHost, hops = hosts - 1;
  if (kind == Collective::ALL_REDUCE) {
    sent *= 2;
    near *= 2;
    far *= 2;
    hops = 2 * std::ceil(std::log2(hosts));
  } else if (kind == Collective::ALL_TO_ALL) {
    near = bytes * (inHost - 1) / count;
    far = sent - near;
    hops = 1;
  } else if (kind == Collective::SEND_NEXT || kind == Collective::BROADCAST) {
    sent = near = far = bytes;
    hops = 1;
  }
  double wire = 0, latency = 0;
  if (inHost > 1) {
    wire = near / hostLink.bandwidth;
    latency = hostLink.latency;
  }
  if (hosts > 1) {
    wire = std::max(wire, far / network.bandwidth);
    latency += hops * network.latency;
  }
  double lost = 1 - getSlowest(party).overlap;
  return {latency + wire, lost * (latency + wire), sent};
}

} // namespace dsx
