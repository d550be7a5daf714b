// The devices of a job and the links between them. docs/planning.md explains
// each field.

#pragma once

#include "passes/analysis/Rates.h"
#include "runtime/program/Program.pb.h"

#include <string>

namespace dsx {

/// The ranks that take part in a collective, and how many of them share a host.
struct Party {
  int64_t ranks = 1;
  int64_t inHost = 1;
};

/// What a collective, or a message, asks of each of its ranks.
struct Trip {
  Trip &operator+=(const Trip &other);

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

  Rates getRates() const;
  bool isGpu() const { return target != "cpu"; }
  /// `count` ranks whose numbers are `stride` apart.
  Party along(int64_t stride, int64_t count) const;
  /// Those of an entry in a program's mesh.
  Party findParty(const proto::Interface &interface, int axis) const;
  /// The one that limits `party`.
  const Connection &getSlowest(Party party) const;
  /// `bytes` are those of the whole tensor.
  Trip time(proto::Collective::Kind kind, Party party, double bytes) const;

  /// The preset or the file.
  std::string name;
  std::string target = "cpu";
  int64_t ranks = 1;
  int64_t hostRanks = 1;
  int64_t memory = 0;
  /// FLOP/s, in the order of Effort::Operands.
  std::array<double, 4> peak{};
  double memoryBandwidth = 0;
  double cacheBytes = 0;
  double cacheBandwidth = 0;
  double offloadBandwidth = 0;
  double opOverhead = 0;
  double halfSide = 0;
  double halfLength = 0;
  Efficiency efficiency;
  Connection hostLink, network;
  /// With two, collectives within a host do not queue behind the others.
  int64_t streams = 1;
};

} // namespace dsx
