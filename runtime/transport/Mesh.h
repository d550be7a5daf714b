// One model's view of the other ranks: a transport for each mesh axis, and the
// handshake that keeps ranks from mixing up each other's collectives.

#pragma once

#include "runtime/transport/Transport.h"

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>

namespace dsx {

/// With more ranks, headers go by a tree, and adding up their digests is
/// cheaper than gathering them.
inline constexpr int kMostMeshed = 8;

/// Folds what all ranks must agree on about `transfer` into a hash.
uint64_t hashTransfer(const Transfer &transfer, int axis, uint64_t before);

/// What a rank brings to a handshake. Its size is fixed, so ranks can exchange
/// it whatever they disagree on.
struct Handshake {
  /// A proposal is for something that the rank could also do without its peers,
  /// or with their help.
  // NOLINTNEXTLINE(performance-enum-size): it is sent, so there is no padding.
  enum class Kind : int64_t { Demand, Proposal, Failure };
  /// These are for the mediator, and ranks may differ in them.
  using Terms = std::array<int64_t, 4>;

  Kind kind;
  uint64_t hash;
  int64_t model;
  Terms terms;
  std::array<char, 456> activity;

  bool matches(const Handshake &other) const {
    return kind == other.kind && hash == other.hash && model == other.model &&
           activity == other.activity;
  }
};

/// What becomes of a rank whose peers have brought something else.
enum class Ruling : uint8_t { Granted, Waits, Refused };

/// Gives each rank's number, given this one's.
using Poll = std::function<std::vector<int64_t>(int64_t)>;

/// Runs on all ranks if they differ and one has a proposal, and may use
/// collectives. It refuses on all or on none, and grants only proposals.
using Mediator =
    std::function<Ruling(const std::vector<Handshake> &, const Poll &)>;

class Mesh {
public:
  /// These stand for all ranks where an axis is asked for: for tensors on the
  /// model's device, and for those on the host.
  static constexpr int kWorld = -1;
  static constexpr int kHosts = -2;

  /// `model` tells apart the models that share `hosts`, which carries the
  /// handshakes.
  Mesh(std::shared_ptr<Transport> hosts, int model, Seconds timeout)
      : hosts(std::move(hosts)), world(this->hosts), model(model),
        timeout(timeout) {}

  /// For a model that is not on the host.
  void setWorld(std::shared_ptr<Transport> transport) {
    world = std::move(transport);
  }
  /// The hosts that run the same stages of a pipeline as this one. Without this
  /// call there are no others.
  void setPeers(std::shared_ptr<Transport> transport) {
    peers = std::move(transport);
  }
  /// An entry is null if this rank is not among its ranks.
  void setAxes(std::vector<std::shared_ptr<Transport>> transports) {
    axes = std::move(transports);
  }
  void setTimeout(Seconds given) { timeout = given; }
  void setMediator(Mediator given) { mediator = std::move(given); }
  /// It times all waits from now on.
  void setClock(std::shared_ptr<WaitClock> given) { clock = std::move(given); }
  Transport &getAxis(int axis) const;

  /// Returns once all ranks have made the same call. If they differ it throws
  /// on all of them, saying who does what, and the mesh stays usable. It
  /// waits for the other hosts, never for a device. Meanwhile the mediator
  /// serves the peers' proposals.
  void agree(std::string_view activity, uint64_t hash);
  /// The same with the peers alone.
  void agreeWithPeers(std::string_view activity, uint64_t hash);
  /// Each rank's terms once all have made the same proposal, or nothing if the
  /// mediator has granted this rank's before that. Terms that all share may
  /// stand only once.
  std::optional<std::vector<Handshake::Terms>>
  propose(std::string_view activity, uint64_t hash, Handshake::Terms terms);
  /// Makes the peers' next handshake throw with `reason`. It throws
  /// here too, unless all have that reason.
  void reportFailure(std::string_view reason);

  Transport::Ticket start(int axis, Transfer transfer);
  Transport::Ticket startMessages(int axis, std::vector<Message> messages,
                                  std::string label);
  void wait(int axis, Transport::Ticket ticket);
  /// Agrees on one collective and runs it. With `blocking`, it has ended on
  /// return even on a device.
  void run(int axis, const Transfer &transfer, bool blocking = false);

  /// Breaks all transports, so that no peer goes on waiting for this rank.
  void abort(const std::string &reason);

  /// The payload that this rank has sent, without handshakes.
  int64_t getBytesSent() const { return bytesSent; }

private:
  /// Aborts the mesh if `action` throws.
  template <typename Action>
  auto guard(Action action);
  void await(Transport &among, Transport::Ticket ticket);
  bool isUnanimous(Transport &among, const Handshake &own);
  template <typename Value>
  std::vector<Value> gather(Transport &among, const Value &own,
                            std::string_view label);
  /// Empty if the mediator has granted the proposal.
  std::vector<Handshake> shakeHands(Transport *among, Handshake::Kind kind,
                                    std::string_view activity, uint64_t hash,
                                    Handshake::Terms terms = {});

  std::shared_ptr<Transport> hosts;
  std::shared_ptr<Transport> world;
  std::shared_ptr<Transport> peers;
  std::vector<std::shared_ptr<Transport>> axes;
  Mediator mediator;
  std::shared_ptr<WaitClock> clock = std::make_shared<WaitClock>();
  int model;
  Seconds timeout;
  int64_t bytesSent = 0;
};

} // namespace dsx
