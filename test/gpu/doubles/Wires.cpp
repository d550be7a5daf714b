// Keeps one small slot for each ordered pair of ranks in shared memory.

#include "test/gpu/doubles/Wires.h"

#include "runtime/program/Error.h"
#include "test/gpu/doubles/Machine.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <set>
#include <thread>
#include <vector>

using namespace std::chrono_literals;

namespace dsx::doubles {
namespace {

constexpr int64_t kSlotBytes = 32 << 10;

struct Slot {
  enum State : uint8_t { Idle, Wanted, Filled };
  std::atomic<State> state;
  uint64_t stamp;
  std::array<std::byte, kSlotBytes> data;
};

struct Member {
  std::atomic<int> ranks;
  int device;
};

/// Moves the next part of a parcel if the other end is ready.
bool advance(Slot &slot, const Parcel &parcel, int64_t &done) {
  int64_t bytes = std::min(kSlotBytes, parcel.bytes - done);
  if (!parcel.sent && slot.state == Slot::Idle)
    slot.state = Slot::Wanted;
  if (slot.state != (parcel.sent ? Slot::Wanted : Slot::Filled))
    return false;
  if (parcel.sent) {
    std::copy_n(parcel.data + done, bytes, slot.data.data());
    slot.stamp = parcel.stamp;
  } else {
    if (slot.stamp != parcel.stamp)
      noteFault("the ranks made different NCCL calls");
    std::copy_n(slot.data.data(), bytes, parcel.data + done);
  }
  done += bytes;
  slot.state = parcel.sent           ? Slot::Filled
               : done < parcel.bytes ? Slot::Wanted
                                     : Slot::Idle;
  return true;
}

} // namespace

struct Wires::Board {
  std::array<Member, kDevices> members;
  /// By sender and receiver.
  std::array<std::array<Slot, kDevices>, kDevices> slots;
};

std::string Wires::lay() {
  return keepForGood(SharedSegment::create(sizeof(Board)).release())
      ->getAddress();
}

Wires::Wires(const std::string &address, int rank, int ranks, int device)
    : segment(SharedSegment::open(address, sizeof(Board))),
      board(*reinterpret_cast<Board *>(segment->getData())), rank(rank),
      ranks(ranks) {
  Member &own = board.members.at(rank);
  if (own.ranks != 0)
    fail("the id has been used before");
  own.device = device;
  own.ranks = ranks;
}

bool Wires::haveAllJoined() const {
  return std::ranges::all_of(
      std::span(board.members).first(ranks),
      [](const Member &member) { return member.ranks != 0; });
}

bool Wires::areMisused() const {
  const char *setting = std::getenv("NCCL_MULTI_RANK_GPU_ENABLE");
  bool mayShare = setting && std::string_view(setting) == "1";
  std::set<int> devices;
  return std::ranges::any_of(
      std::span(board.members).first(ranks), [&](const Member &member) {
        return member.ranks != ranks ||
               !(mayShare || devices.insert(member.device).second);
      });
}

bool Wires::move(std::span<const Parcel> parcels,
                 const std::atomic<bool> &stop) {
  std::vector<int64_t> done(parcels.size());
  while (!stop) {
    // Parcels on one wire go in their order.
    std::set<std::pair<bool, int>> busy;
    bool moved = false;
    for (size_t index = 0; index < parcels.size(); ++index) {
      const Parcel &parcel = parcels[index];
      Slot &slot = parcel.sent ? board.slots[rank][parcel.peer]
                               : board.slots[parcel.peer][rank];
      if (done[index] < parcel.bytes &&
          busy.emplace(parcel.sent, parcel.peer).second)
        moved |= advance(slot, parcel, done[index]);
    }
    if (busy.empty())
      return true;
    if (!moved)
      std::this_thread::sleep_for(50us);
  }
  return false;
}

} // namespace dsx::doubles
