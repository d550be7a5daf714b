// The double of NCCL, for communicators that do not block. A call's work
// reaches its stream only at a later poll, as it may with the real library.

#include "runtime/program/Error.h"
#include "runtime/program/Sizes.h"
#include "runtime/transport/Sum.h"
#include "test/gpu/doubles/Controls.h"
#include "test/gpu/doubles/Machine.h"
#include "test/gpu/doubles/Wires.h"

#include <nccl.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <thread>

using namespace dsx;
using namespace dsx::doubles;
using namespace std::chrono_literals;

namespace {

enum class Kind : uint8_t {
  AllGather,
  ReduceScatter,
  AllReduce,
  Broadcast,
  Reduce,
  Send,
  Receive
};

struct Call {
  Kind kind;
  uint64_t input;
  uint64_t output;
  /// The bytes of NCCL's count, which for some kinds is one piece.
  int64_t bytes;
  proto::ElementType type;
  ncclRedOp_t op;
  /// Or the root.
  int peer;
};

} // namespace

/// Never destroyed, so that a use after its end can be told.
// NOLINTNEXTLINE(readability-identifier-naming)
struct ncclComm {
  enum class State : uint8_t {
    Connecting,
    Ready,
    Queueing,
    Leaving,
    Left,
    Ended
  };

  int rank;
  int ranks;
  int device;
  Wires wires;
  State state = State::Connecting;
  std::atomic<ncclResult_t> error = ncclSuccess;
  std::atomic<bool> aborted = false;
  std::atomic<int> callers = 0;
  /// The calls that are yet to be queued, and their stream.
  std::vector<Call> calls{};
  Stream *stream = nullptr;
  int polls = 0;
  /// After the last work that was queued.
  Mark last{};
};

namespace {

using State = ncclComm::State;

std::array<std::atomic<bool>, kDevices> networkBreaks;
thread_local int groupDepth = 0;
thread_local ncclComm *grouped = nullptr;

/// NCCL is not safe for two threads in one communicator.
struct Visit {
  explicit Visit(ncclComm &comm) : comm(comm) {
    if (comm.callers++ > 0)
      noteFault("two threads are in one communicator");
    if (comm.state == State::Ended)
      noteFault("a communicator is used after its end");
  }
  Visit(const Visit &) = delete;
  Visit &operator=(const Visit &) = delete;
  ~Visit() { --comm.callers; }

  ncclComm &comm;
};

std::optional<proto::ElementType> toElementType(ncclDataType_t type) {
  static const std::map<ncclDataType_t, proto::ElementType> kTypes{
      {ncclInt8, proto::I8},     {ncclUint8, proto::U8},
      {ncclInt32, proto::I32},   {ncclInt64, proto::I64},
      {ncclFloat16, proto::F16}, {ncclFloat32, proto::F32},
      {ncclFloat64, proto::F64}, {ncclBfloat16, proto::BF16}};
  return kTypes.contains(type) ? std::optional(kTypes.at(type)) : std::nullopt;
}

int64_t countInputBytes(const ncclComm &comm, const Call &call) {
  bool reads = call.kind != Kind::Receive &&
               (call.kind != Kind::Broadcast || call.peer == comm.rank);
  return reads
             ? call.bytes * (call.kind == Kind::ReduceScatter ? comm.ranks : 1)
             : 0;
}

int64_t countOutputBytes(const ncclComm &comm, const Call &call) {
  return call.kind == Kind::Send ||
                 (call.kind == Kind::Reduce && call.peer != comm.rank)
             ? 0
             : call.bytes * (call.kind == Kind::AllGather ? comm.ranks : 1);
}

/// Whether the buffers are apart, or in place as the documentation defines it.
bool areBuffersLegal(const ncclComm &comm, const Call &call) {
  int64_t own = comm.rank * call.bytes;
  return call.input + countInputBytes(comm, call) <= call.output ||
         call.output + countOutputBytes(comm, call) <= call.input ||
         call.input + (call.kind == Kind::ReduceScatter ? own : 0) ==
             call.output + (call.kind == Kind::AllGather ? own : 0);
}

void combine(const Call &call, std::span<const std::byte *const> terms,
             std::byte *output) {
  if (call.op == ncclAvg)
    return addTerms({call.type, 1.0 / static_cast<double>(terms.size())}, terms,
                    output, call.bytes);
  if (terms.size() > 1 && call.op == ncclSum)
    return addTerms({call.type}, terms, output, call.bytes);
  for (int64_t index = 0; index < call.bytes; ++index)
    output[index] = (*std::ranges::max_element(
        terms, {}, [&](const std::byte *term) { return term[index]; }))[index];
}

void runCollective(ncclComm &comm, const Call &call, std::byte *input,
                   std::byte *output) {
  uint64_t stamp = ((call.bytes * 16 + call.type) * 8 + call.op) * 8 +
                   static_cast<int>(call.kind);
  bool broadcasts = call.kind == Kind::Broadcast;
  bool reduces = call.kind == Kind::Reduce;
  std::vector<std::byte> received(comm.ranks * call.bytes);
  std::vector<const std::byte *> terms;
  std::vector<Parcel> parcels;
  for (int peer = 0; peer < comm.ranks; ++peer) {
    if (reduces ? peer == call.peer : !broadcasts || comm.rank == call.peer)
      parcels.push_back(
          {true, peer,
           input + (call.kind == Kind::ReduceScatter ? peer * call.bytes : 0),
           call.bytes, stamp});
    if (reduces ? comm.rank == call.peer : !broadcasts || peer == call.peer) {
      parcels.push_back(
          {false, peer, &received[peer * call.bytes], call.bytes, stamp});
      terms.push_back(parcels.back().data);
    }
  }
  if (!comm.wires.move(parcels, comm.aborted) || terms.empty())
    return;
  if (call.kind == Kind::AllGather)
    std::ranges::copy(received, output);
  else
    combine(call, terms, output);
}

void run(ncclComm &comm, const std::vector<Call> &calls, const Job &job) {
  if (networkBreaks[comm.device].exchange(false))
    comm.error = ncclRemoteError;
  while (comm.error != ncclSuccess && !comm.aborted)
    std::this_thread::sleep_for(1ms);
  std::vector<Parcel> messages;
  for (const Call &call : calls) {
    std::byte *input =
        job.touch(call.input, countInputBytes(comm, call), false);
    std::byte *output =
        job.touch(call.output, countOutputBytes(comm, call), true);
    if (call.kind == Kind::Send || call.kind == Kind::Receive)
      messages.push_back({call.kind == Kind::Send, call.peer,
                          input ? input : output, call.bytes,
                          static_cast<uint64_t>(call.bytes)});
    else if (call.bytes > 0)
      runCollective(comm, call, input, output);
  }
  comm.wires.move(messages, comm.aborted);
}

ncclResult_t startQueueing(ncclComm &comm) {
  comm.state = State::Queueing;
  comm.polls = 0;
  comm.stream->reserved = true;
  return ncclInProgress;
}

ncclResult_t submit(Kind kind, const void *input, void *output, size_t count,
                    ncclDataType_t datatype, ncclRedOp_t op, int peer,
                    ncclComm_t comm, cudaStream_t handle) {
  std::optional<proto::ElementType> type = toElementType(datatype);
  if (!comm || !type || peer < 0 || peer >= comm->ranks ||
      (op != ncclSum && op != ncclAvg &&
       (op != ncclMax || datatype != ncclUint8)))
    return ncclInvalidArgument;
  Visit visit(*comm);
  if (comm->error != ncclSuccess)
    return comm->error;
  Call call{kind,
            reinterpret_cast<uintptr_t>(input),
            reinterpret_cast<uintptr_t>(output),
            static_cast<int64_t>(count) * getElementBytes(*type),
            *type,
            op,
            peer};
  auto isOnDevice = [&](uint64_t address, int64_t bytes) {
    return bytes == 0 ||
           address + bytes <= findAllocation(comm->device, address).end;
  };
  Stream &stream = handle ? *reinterpret_cast<Stream *>(handle)
                          : Stream::getDefault(comm->device);
  if (comm->state != State::Ready || stream.device != comm->device ||
      !isOnDevice(call.input, countInputBytes(*comm, call)) ||
      !isOnDevice(call.output, countOutputBytes(*comm, call)) ||
      !areBuffersLegal(*comm, call))
    return ncclInvalidArgument;
  comm->calls.push_back(call);
  comm->stream = &stream;
  if (groupDepth == 0)
    return startQueueing(*comm);
  grouped = comm;
  return ncclSuccess;
}

void makeProgress(ncclComm &comm) {
  if (comm.state == State::Connecting && comm.wires.haveAllJoined()) {
    comm.state = State::Ready;
    comm.error = comm.wires.areMisused() ? ncclInvalidUsage : ncclSuccess;
  } else if (comm.state == State::Queueing && ++comm.polls > 1) {
    comm.stream->push("NCCL", [&comm, calls = std::exchange(comm.calls, {})](
                                  const Job &job) { run(comm, calls, job); });
    comm.last = comm.stream->getMark();
    comm.stream->reserved = false;
    comm.state = State::Ready;
  } else if (comm.state == State::Leaving && comm.last.isReached()) {
    comm.state = State::Left;
  }
}

} // namespace

void dsxBreakNetwork(int device) { networkBreaks.at(device) = true; }

DSX_EXPORT const char *ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError
             ? "remote process exited or there was a network error"
         : result == ncclInvalidUsage ? "invalid usage"
                                      : "invalid argument";
}

DSX_EXPORT const char *ncclGetLastError(ncclComm_t) { return ""; }

DSX_EXPORT ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  *id = {};
  Wires::lay().copy(id->internal, sizeof id->internal - 1);
  return ncclSuccess;
}

DSX_EXPORT ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int ranks,
                                               ncclUniqueId id, int rank,
                                               ncclConfig_t *config) {
  if (rank < 0 || rank >= ranks || !config || config->magic != 0xcafebeef ||
      config->blocking != 0 || config->maxCTAs < 1)
    return ncclInvalidArgument;
  // Without a context the real one takes device 0, and so do all other ranks.
  int device = std::max(getCurrentDevice(), 0);
  try {
    *comm = keepForGood(new ncclComm{rank, ranks, device,
                                     Wires(id.internal, rank, ranks, device)});
  } catch (const std::exception &) {
    return ncclSystemError;
  }
  return ncclInProgress;
}

DSX_EXPORT ncclResult_t ncclCommGetAsyncError(ncclComm_t comm,
                                              ncclResult_t *state) {
  if (!comm)
    return ncclInvalidArgument;
  Visit visit(*comm);
  makeProgress(*comm);
  bool idle = comm->state == State::Ready || comm->state == State::Left;
  *state = comm->error != ncclSuccess ? comm->error.load()
           : idle                     ? ncclSuccess
                                      : ncclInProgress;
  return ncclSuccess;
}

DSX_EXPORT ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  Visit visit(*comm);
  if (comm->state != State::Ready)
    return ncclInvalidArgument;
  comm->state = State::Leaving;
  return ncclInProgress;
}

DSX_EXPORT ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  Visit visit(*comm);
  if (std::exchange(comm->state, State::Ended) != State::Left)
    noteFault("ncclCommDestroy may hang: the communicator is not finalized");
  return ncclSuccess;
}

DSX_EXPORT ncclResult_t ncclCommAbort(ncclComm_t comm) {
  Visit visit(*comm);
  if (std::exchange(comm->state, State::Ended) == State::Queueing)
    comm->stream->reserved = false;
  comm->aborted = true;
  // Freeing memory waits for the stream, and so for other communicators on it.
  block(comm->last);
  return ncclSuccess;
}

DSX_EXPORT ncclResult_t ncclAllGather(const void *input, void *output,
                                      size_t count, ncclDataType_t type,
                                      ncclComm_t comm, cudaStream_t stream) {
  return submit(Kind::AllGather, input, output, count, type, ncclSum, 0, comm,
                stream);
}

DSX_EXPORT ncclResult_t ncclReduceScatter(const void *input, void *output,
                                          size_t count, ncclDataType_t type,
                                          ncclRedOp_t op, ncclComm_t comm,
                                          cudaStream_t stream) {
  return submit(Kind::ReduceScatter, input, output, count, type, op, 0, comm,
                stream);
}

DSX_EXPORT ncclResult_t ncclAllReduce(const void *input, void *output,
                                      size_t count, ncclDataType_t type,
                                      ncclRedOp_t op, ncclComm_t comm,
                                      cudaStream_t stream) {
  return submit(Kind::AllReduce, input, output, count, type, op, 0, comm,
                stream);
}

DSX_EXPORT ncclResult_t ncclReduce(const void *input, void *output,
                                   size_t count, ncclDataType_t type,
                                   ncclRedOp_t op, int root, ncclComm_t comm,
                                   cudaStream_t stream) {
  return submit(Kind::Reduce, input, output, count, type, op, root, comm,
                stream);
}

DSX_EXPORT ncclResult_t ncclBroadcast(const void *input, void *output,
                                      size_t count, ncclDataType_t type,
                                      int root, ncclComm_t comm,
                                      cudaStream_t stream) {
  return submit(Kind::Broadcast, input, output, count, type, ncclSum, root,
                comm, stream);
}

DSX_EXPORT ncclResult_t ncclSend(const void *input, size_t count,
                                 ncclDataType_t type, int peer, ncclComm_t comm,
                                 cudaStream_t stream) {
  return submit(Kind::Send, input, nullptr, count, type, ncclSum, peer, comm,
                stream);
}

DSX_EXPORT ncclResult_t ncclRecv(void *output, size_t count,
                                 ncclDataType_t type, int peer, ncclComm_t comm,
                                 cudaStream_t stream) {
  return submit(Kind::Receive, nullptr, output, count, type, ncclSum, peer,
                comm, stream);
}

DSX_EXPORT ncclResult_t ncclGroupStart() {
  ++groupDepth;
  return ncclSuccess;
}

DSX_EXPORT ncclResult_t ncclGroupEnd() {
  if (groupDepth == 0)
    return ncclInvalidUsage;
  if (--groupDepth > 0 || !grouped)
    return ncclSuccess;
  return startQueueing(*std::exchange(grouped, nullptr));
}
