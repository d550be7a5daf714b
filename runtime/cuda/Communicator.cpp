// Maps transfers to NCCL's calls and types.

#include "runtime/cuda/Communicator.h"

#include "runtime/program/Error.h"
#include "runtime/program/Sizes.h"

#include <algorithm>
#include <utility>

namespace dsx {
namespace {

struct Sum {
  ncclDataType_t type;
  /// How many of NCCL's elements one of ours is.
  int64_t parts = 1;
  ncclRedOp_t op = ncclSum;
};

Sum describeSum(proto::ElementType type) {
  switch (type) {
  case proto::F32:
    return {ncclFloat32};
  case proto::F64:
    return {ncclFloat64};
  case proto::F16:
    return {ncclFloat16};
  case proto::BF16:
    return {ncclBfloat16};
  case proto::BOOL:
    return {ncclUint8, 1, ncclMax};
  case proto::U8:
    return {ncclUint8};
  case proto::I8:
    return {ncclInt8};
  case proto::I32:
    return {ncclInt32};
  case proto::I64:
    return {ncclInt64};
  case proto::C64:
    return {ncclFloat32, 2};
  case proto::C128:
    return {ncclFloat64, 2};
  default:
    fail("NCCL cannot add elements of ", proto::ElementType_Name(type));
  }
}

/// The group belongs to the thread, and must end whatever happens.
template <typename Calls>
void inGroup(const Nccl &nccl, Calls calls) {
  nccl.check(nccl.ncclGroupStart());
  try {
    calls();
  } catch (const Error &) {
    nccl.ncclGroupEnd();
    throw;
  }
  nccl.check(nccl.ncclGroupEnd());
}

} // namespace

std::string Communicator::makeId(const Nccl &nccl) {
  ncclUniqueId id{};
  nccl.check(nccl.ncclGetUniqueId(&id));
  return {id.internal, sizeof id.internal};
}

Communicator::Communicator(const Nccl &nccl, const std::string &id, int rank,
                           int ranks, int mostBlocks)
    : nccl(nccl), rank(rank), ranks(ranks) {
  ncclUniqueId unique{};
  id.copy(unique.internal, sizeof unique.internal);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  config.maxCTAs = std::max(mostBlocks, 1);
  nccl.check(
      nccl.ncclCommInitRankConfig(&handle, ranks, unique, rank, &config));
}

ncclComm_t Communicator::getHandle() const {
  if (!handle)
    fail("the communicator has been closed");
  return handle;
}

void Communicator::start(const Transfer &transfer, CUstream stream) {
  std::scoped_lock lock(mutex);
  ncclComm_t comm = getHandle();
  std::byte *output = transfer.output;
  const std::byte *input = transfer.input ? transfer.input : output;
  // What is only copied goes as bytes, so that every type can.
  int64_t bytes = transfer.elements * getElementBytes(transfer.type);
  if (transfer.kind == proto::Collective::BROADCAST)
    return nccl.check(nccl.ncclBroadcast(input, output, bytes, ncclUint8,
                                         /*root=*/0, comm, stream));
  if (transfer.kind == proto::Collective::ALL_GATHER) {
    int64_t piece = bytes / ranks;
    return nccl.check(
        nccl.ncclAllGather(transfer.input ? input : output + rank * piece,
                           output, piece, ncclUint8, comm, stream));
  }
  auto [type, parts, op] = describeSum(transfer.type);
  int64_t count = transfer.elements * parts;
  if (transfer.scale != 1 && transfer.scale != 1.0 / ranks)
    fail("NCCL cannot scale a sum of ", ranks, " terms by ", transfer.scale);
  op = transfer.scale == 1 ? op : ncclAvg;
  nccl.check(
      transfer.kind == proto::Collective::ALL_REDUCE
          ? nccl.ncclAllReduce(input, output, count, type, op, comm, stream)
          : nccl.ncclReduceScatter(input, output, count / ranks, type, op, comm,
                                   stream));
}

/// Rows that the ranks share evenly take one collective each, and others one
/// for each owner, as PyTorch does with pieces of different sizes.
void Communicator::startByRows(const Transfer &transfer, const Shares &shares,
                               CUstream stream) {
  std::scoped_lock lock(mutex);
  ncclComm_t comm = getHandle();
  bool gathers = transfer.kind == proto::Collective::ALL_GATHER;
  Sum sum = gathers ? Sum{ncclUint8} : describeSum(transfer.type);
  int64_t unit = gathers ? 1 : getElementBytes(transfer.type) / sum.parts;
  bool isEven = shares.isEven();
  inGroup(nccl, [&] {
    for (int64_t row = 0; row < shares.rows; ++row) {
      int64_t start = row * shares.bounds.back();
      for (int owner = 0; owner < (isEven ? 1 : ranks); ++owner) {
        int64_t at = start + shares.bounds[owner];
        int64_t count = shares.getWidth(owner) / unit;
        if (count == 0)
          continue;
        std::byte *output =
            transfer.output + (gathers ? at : row * shares.getWidth(rank));
        if (gathers && isEven)
          nccl.check(nccl.ncclAllGather(output + shares.bounds[rank], output,
                                        count, sum.type, comm, stream));
        else if (gathers)
          nccl.check(nccl.ncclBroadcast(output, output, count, sum.type, owner,
                                        comm, stream));
        else if (isEven)
          nccl.check(nccl.ncclReduceScatter(transfer.input + at, output, count,
                                            sum.type, sum.op, comm, stream));
        else
          nccl.check(nccl.ncclReduce(transfer.input + at,
                                     owner == rank ? output : nullptr, count,
                                     sum.type, sum.op, owner, comm, stream));
      }
    }
  });
}

void Communicator::start(std::span<const Message> messages, CUstream stream) {
  std::scoped_lock lock(mutex);
  ncclComm_t comm = getHandle();
  inGroup(nccl, [&] {
    for (const auto &[kind, peer, data, bytes] : messages)
      nccl.check(
          kind == Message::Kind::Send
              ? nccl.ncclSend(data, bytes, ncclUint8, peer, comm, stream)
              : nccl.ncclRecv(data, bytes, ncclUint8, peer, comm, stream));
  });
}

bool Communicator::isBusy() {
  std::scoped_lock lock(mutex);
  ncclResult_t state = ncclSuccess;
  nccl.check(nccl.ncclCommGetAsyncError(getHandle(), &state));
  nccl.check(state);
  return state == ncclInProgress;
}

void Communicator::startLeaving() {
  std::scoped_lock lock(mutex);
  nccl.check(nccl.ncclCommFinalize(getHandle()));
}

void Communicator::leave() {
  std::scoped_lock lock(mutex);
  if (handle)
    nccl.check(nccl.ncclCommDestroy(std::exchange(handle, nullptr)));
}

void Communicator::abort() {
  std::scoped_lock lock(mutex);
  if (handle)
    nccl.ncclCommAbort(std::exchange(handle, nullptr));
}

} // namespace dsx
