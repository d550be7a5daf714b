// Implements the handshake and routes collectives to their axis.

#include "runtime/transport/Mesh.h"

#include "runtime/program/Checksum.h"
#include "runtime/program/Error.h"

#include <algorithm>
#include <array>

namespace dsx {
namespace {

std::string describeMismatch(const std::vector<Handshake> &all,
                             const Transport &among) {
  std::string message = "the ranks are out of step:";
  for (auto it = all.begin(); it != all.end(); ++it) {
    auto isSame = [&](const Handshake &other) { return it->matches(other); };
    if (std::any_of(all.begin(), it, isSame))
      continue;
    auto others = std::count_if(it + 1, all.end(), isSame);
    message +=
        concat("\n  rank ", among.getMember(static_cast<int>(it - all.begin())),
               others ? concat(" and ", others, " more") : "",
               it->model ? concat(", model ", it->model) : "", ": ",
               it->activity.data());
    if (std::ranges::any_of(all, [&](const Handshake &other) {
          return other.activity == it->activity && other.hash != it->hash;
        }))
      message += concat(" (collectives ", std::hex, it->hash, ")");
  }
  return message + "\nAll ranks must make the same backwards, optimizer steps "
                   "and writes, on the same number of batches.";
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

void Mesh::await(Transport &among, Transport::Ticket ticket) {
  clock->startWait();
  try {
    among.wait(ticket, timeout);
  } catch (const Error &) {
    clock->endWait();
    throw;
  }
  clock->endWait();
}

/// Whether all ranks have the same bytes in `own`. Numbers are all equal just
/// if the mean of their squares is the square of their mean, so every rank
/// comes to the same verdict from a few sums.
bool Mesh::isUnanimous(Transport &among, const Handshake &own) {
  uint64_t digest =
      checksum({reinterpret_cast<const char *>(&own), sizeof own});
  constexpr int kWords = 4, kBits = 16;
  std::array<uint64_t, kWords + 1> sums{};
  for (int word = 0; word < kWords; ++word) {
    sums[word] = static_cast<uint16_t>(digest >> (kBits * word));
    sums.back() += sums[word] * sums[word];
  }
  auto *data = reinterpret_cast<std::byte *>(sums.data());
  await(among, among.start({proto::Collective::ALL_REDUCE, proto::I64, data,
                            data, sums.size(), own.activity.data()}));
  uint64_t squares = 0;
  for (int word = 0; word < kWords; ++word)
    squares += sums[word] * sums[word];
  return squares == sums.back() * among.getRanks();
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
  shakeHands(hosts.get(), Handshake::Kind::Demand, activity, hash);
}

void Mesh::agreeWithPeers(std::string_view activity, uint64_t hash) {
  shakeHands(peers.get(), Handshake::Kind::Demand, activity, hash);
}

std::optional<std::vector<Handshake::Terms>>
Mesh::propose(std::string_view activity, uint64_t hash,
              Handshake::Terms terms) {
  std::vector<Handshake::Terms> all;
  for (const Handshake &each : shakeHands(
           hosts.get(), Handshake::Kind::Proposal, activity, hash, terms))
    all.push_back(each.terms);
  return all.empty() ? std::nullopt : std::optional(std::move(all));
}

void Mesh::reportFailure(std::string_view reason) {
  shakeHands(hosts.get(), Handshake::Kind::Failure, reason, 0);
}

template <typename Value>
std::vector<Value> Mesh::gather(Transport &among, const Value &own,
                                std::string_view label) {
  std::vector<Value> all(among.getRanks(), own);
  Transfer exchange{proto::Collective::ALL_GATHER,
                    proto::U8,
                    nullptr,
                    reinterpret_cast<std::byte *>(all.data()),
                    static_cast<int64_t>(all.size() * sizeof(Value)),
                    std::string(label)};
  guard([&] { await(among, among.start(std::move(exchange))); });
  return all;
}

std::vector<Handshake> Mesh::shakeHands(Transport *among, Handshake::Kind kind,
                                        std::string_view activity,
                                        uint64_t hash, Handshake::Terms terms) {
  guard([&] {
    world->reportLateFailure();
    for (const auto &axis : axes)
      if (axis)
        axis->reportLateFailure();
  });
  Handshake own{kind, hash, model, terms, {}};
  activity.copy(own.activity.data(), own.activity.size() - 1);
  if (!among)
    return {own};
  Poll poll = [&](int64_t answer) { return gather(*among, answer, "a poll"); };
  while (true) {
    if (among->getRanks() > kMostMeshed &&
        guard([&] { return isUnanimous(*among, own); }))
      return {own};
    std::vector<Handshake> all = gather(*among, own, activity);
    if (std::ranges::all_of(all, std::bind_front(&Handshake::matches, own)))
      return all;
    auto has = [&](Handshake::Kind wanted) {
      return std::ranges::count(all, wanted, &Handshake::kind) > 0;
    };
    bool mediates = mediator && has(Handshake::Kind::Proposal) &&
                    !has(Handshake::Kind::Failure);
    Ruling ruling = mediates ? mediator(all, poll) : Ruling::Refused;
    if (ruling == Ruling::Granted)
      return {};
    if (ruling == Ruling::Refused)
      fail(describeMismatch(all, *among));
  }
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
  guard([&] { await(getAxis(axis), ticket); });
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
