// One model's view of the other ranks: a transport for each mesh axis, and the
// handshake that keeps ranks from mixing up each other's collectives.

#pragma once

#include "runtime/program/Error.h"
#include "runtime/transport/Transport.h"

#include <memory>
#include <string_view>

namespace dsx {

/// Folds what all ranks must agree on about `transfer` into a hash.
uint64_t hashTransfer(const Transfer &transfer, int axis, uint64_t before);

/// All ranks are in the same handshake, but about to run different collectives.
class CollectiveMismatch : public Error {
  using Error::Error;
};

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
  Transport &getAxis(int axis) const;

  /// Returns once all ranks have made the same call. If they differ it throws
  /// on all of them, saying who does what, and the mesh stays usable. It
  /// waits for the other hosts, never for a device.
  void agree(std::string_view activity, uint64_t hash);
  /// The same with the peers alone.
  void agreeWithPeers(std::string_view activity, uint64_t hash);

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
  void shakeHands(Transport *among, std::string_view activity, uint64_t hash);

  std::shared_ptr<Transport> hosts;
  std::shared_ptr<Transport> world;
  std::shared_ptr<Transport> peers;
  std::vector<std::shared_ptr<Transport>> axes;
  int model;
  Seconds timeout;
  int64_t bytesSent = 0;
};

} // namespace dsx
