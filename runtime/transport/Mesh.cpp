// Implements the handshake and routes collectives to their axis.

#include "runtime/transport/Mesh.h"

#include "runtime/program/Checksum.h"
#include "runtime/program/Error.h"

#include <algorithm>
#include <array>

namespace dsx {
namespace {

/// What a rank is about to do. Its size is fixed, so ranks can exchange it
/// whatever they disagree on.
struct Header {
  uint64_t hash;
  int64_t model;
  std::array<char, 496> activity;

  bool operator==(const Header &) const = default;
};

std::string describeMismatch(const std::vector<Header> &headers,
                             const Transport &among) {
  std::string message = "the ranks are out of step:";
  for (auto it = headers.begin(); it != headers.end(); ++it) {
    if (std::find(headers.begin(), it, *it) != it)
      continue;
    auto others = std::count(it + 1, headers.end(), *it);
    message += concat("\n  rank ",
                      among.getMember(static_cast<int>(it - headers.begin())),
                      others ? concat(" and ", others, " more") : "",
                      ", model ", it->model, ": ", it->activity.data());
    if (std::count_if(headers.begin(), headers.end(), [&](const Header &other) {
          return other.activity == it->activity && other.hash != it->hash;
        }))
      message += concat(" (collectives ", std::hex, it->hash, ")");
  }
  return message + "\nAll ranks must make the same calls in the same order, on "
                   "the same number of batches, and take the same branches.";
}

} // namespace

uint64_t hashTransfer(const Transfer &transfer, int axis, uint64_t before) {
  std::array<int64_t, 4> facts{transfer.kind, transfer.type, transfer.elements,
                               axis};
  std::string_view bytes(reinterpret_cast<char *>(facts.data()), sizeof facts);
  return checksum(transfer.label, checksum(bytes, before));
}

template <typename Action>
auto Mesh::guard(Action action) {
  try {
    return action();
  } catch (const Error &error) {
    abort(error.what());
    throw;
  }
}

Transport &Mesh::getAxis(int axis) const {
  if (axis == kHosts)
    return *hosts;
  if (axis == kWorld)
    return *world;
  if (axis < 0 || axis >= std::ssize(axes))
    fail("there is no mesh axis ", axis, ": the mesh has ", axes.size());
  if (!axes[axis])
    fail("this rank has no part in mesh axis ", axis);
  return *axes[axis];
}

void Mesh::agree(std::string_view activity, uint64_t hash) {
  shakeHands(hosts.get(), activity, hash);
}

void Mesh::agreeWithPeers(std::string_view activity, uint64_t hash) {
  shakeHands(peers.get(), activity, hash);
}

void Mesh::shakeHands(Transport *among, std::string_view activity,
                      uint64_t hash) {
  guard([&] {
    world->reportLateFailure();
    for (const auto &axis : axes)
      if (axis)
        axis->reportLateFailure();
  });
  if (!among)
    return;
  std::vector<Header> headers(among->getRanks());
  Header &own = headers[among->getRank()];
  own.hash = hash;
  own.model = model;
  activity.copy(own.activity.data(), own.activity.size() - 1);
  Transfer exchange{proto::Collective::ALL_GATHER,
                    proto::U8,
                    nullptr,
                    reinterpret_cast<std::byte *>(headers.data()),
                    static_cast<int64_t>(headers.size() * sizeof(Header)),
                    std::string(activity)};
  guard([&] { among->wait(among->start(std::move(exchange)), timeout); });
  if (std::ranges::count(headers, own) == std::ssize(headers))
    return;
  if (std::ranges::all_of(headers, [&](const Header &other) {
        return other.model == own.model && other.activity == own.activity;
      }))
    throw CollectiveMismatch(describeMismatch(headers, *among));
  fail(describeMismatch(headers, *among));
}

Transport::Ticket Mesh::start(int axis, Transfer transfer) {
  Transport &transport = getAxis(axis);
  bytesSent += transport.countBytesSent(transfer);
  return guard([&] { return transport.start(std::move(transfer)); });
}

Transport::Ticket Mesh::startMessages(int axis, std::vector<Message> messages,
                                      std::string label) {
  Transport &transport = getAxis(axis);
  for (const Message &message : messages)
    bytesSent += message.kind == Message::Kind::Send ? message.bytes : 0;
  return guard([&] {
    return transport.startMessages(std::move(messages), std::move(label));
  });
}

void Mesh::wait(int axis, Transport::Ticket ticket) {
  guard([&] { getAxis(axis).wait(ticket, timeout); });
}

void Mesh::run(int axis, const Transfer &transfer, bool blocking) {
  agree(transfer.label, hashTransfer(transfer, axis, kEmptyChecksum));
  wait(axis, start(axis, transfer));
  if (blocking)
    guard([&] { getAxis(axis).synchronize(); });
}

void Mesh::abort(const std::string &reason) {
  hosts->abort(reason);
  world->abort(reason);
  if (peers)
    peers->abort(reason);
  for (const auto &axis : axes)
    if (axis)
      axis->abort(reason);
}

} // namespace dsx
