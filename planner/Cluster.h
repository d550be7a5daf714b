// The devices of a job and the links between them. docs/planning.md explains
// each field.

#pragma once

#include "runtime/program/OpCost.h"
#include "runtime/program/Options.pb.h"
#include "runtime/program/Program.pb.h"

#include <array>
#include <string>

namespace dsx {

/// The ranks that take part in a collective, and how many of them share a host.
struct CommGroup {
  int64_t ranks = 1;
  int64_t inHost = 1;
};

/// What a collective, or a message, asks of each of its ranks.
struct CommCost {
  CommCost &operator+=(const CommCost &other);

  double seconds = 0;
  /// The part of those that computation beside it loses.
  double taken = 0;
  double bytesSent = 0;
};

/// All is in seconds and bytes, and for one rank.
struct Cluster {
  struct Connection {
    /// Each way.
    double bandwidth = 0;
    double latency = 0;
    double overlap = 0;
  };

  struct Efficiency {
    double matmul = 1, fp8 = 1, attention = 1, memory = 1;
  };

  /// As the passes take them.
  proto::Rates getRates() const;
  /// That of its arithmetic or of its memory traffic, whichever is longer.
  double time(const OpCost &cost) const;
  bool isGpu() const { return target != "cpu"; }
  /// `count` ranks whose numbers are `stride` apart.
  CommGroup along(int64_t stride, int64_t count) const;
  /// Those of an entry in a program's mesh.
  CommGroup findCommGroup(const proto::Interface &interface, int axis) const;
  /// The one that limits `group`.
  const Connection &getSlowest(CommGroup group) const;
  /// `bytes` are those of the whole tensor.
  CommCost time(proto::Collective::Kind kind, CommGroup group,
                double bytes) const;

  /// The preset or the file.
  std::string name;
  std::string target = "cpu";
  int64_t ranks = 1;
  int64_t hostRanks = 1;
  int64_t memory = 0;
  /// FLOP/s, in the order of OpCost::Operands.
  std::array<double, 4> peak{};
  double memoryBandwidth = 0;
  /// An op that touches less than this has the cache's bandwidth.
  double cacheBytes = 0;
  double cacheBandwidth = 0;
  double offloadBandwidth = 0;
  double opOverhead = 0;
  /// A matmul with one side this short runs at half the rate, as does attention
  /// over this many keys.
  double halfSide = 0;
  double halfLength = 0;
  Efficiency efficiency;
  Connection hostLink, network;
  /// What each hop within a host adds to a ring's or a tree's latency.
  double hostHop = 0;
  /// With two, collectives within a host do not queue behind the others.
  int64_t streams = 1;
};

/// `spec` is a preset in the folder `presets` or a YAML file, after an optional
/// count of ranks: "64xh100", "ours.yaml". Throws dsx::Error.
Cluster readCluster(const std::string &spec, const std::string &presets);

} // namespace dsx
