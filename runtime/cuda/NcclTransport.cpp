// NCCL neither times out nor notices a peer that gives up, so ranks that have
// waited for a while talk through the store. Its keys are:
//   id           the communicator's, from the first rank
//   reached/<r>  the number of the collective that rank r has been waiting in
//   failure      why some rank aborted

#include "runtime/cuda/NcclTransport.h"

#include "runtime/program/Error.h"
#include "runtime/program/Streams.h"

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <limits>

using namespace std::chrono_literals;

namespace dsx {

constexpr auto kWatchInterval = 10ms;
/// A healthy collective ends before anyone troubles the store. A larger group
/// asks less often, since one server answers all.
constexpr Seconds kStoreInterval = 1s;
constexpr double kRanksPerInterval = 256;
/// Of the ranks after its own, a rank looks for a late one among so many.
constexpr int kSuspects = 16;
/// How long a rank that leaves waits for its peers to do so too.
constexpr Seconds kFarewell = 5s;
/// How long the store may hold up the watchdog.
constexpr Seconds kStorePatience = 10s;

Lane::Lane(std::shared_ptr<Gpu> shared, const std::string &ncclPath,
           const Lane *sibling)
    : gpu(std::move(shared)), nccl(ncclPath),
      health(sibling ? sibling->health : std::make_shared<Health>()) {
  // Peers wait for its kernels, so they go first.
  stream = gpu->createStream(std::numeric_limits<int>::min());
}

Lane::~Lane() {
  Gpu::Scope scope(*gpu);
  gpu->driver.cuStreamDestroy(stream);
}

void Lane::breakDown(Failure cause) {
  std::scoped_lock lock(health->mutex);
  if (!health->failure)
    health->failure = std::move(cause);
}

std::optional<Lane::Failure> Lane::findFailure() {
  std::scoped_lock lock(health->mutex);
  return health->failure;
}

NcclTransport::NcclTransport(std::shared_ptr<Lane> lane, Group group,
                             c10::intrusive_ptr<c10d::Store> store,
                             Seconds timeout)
    : Transport(std::move(group)), lane(std::move(lane)),
      store(std::move(store), std::min(timeout, kStorePatience)),
      patience(timeout) {
  try {
    connect();
  } catch (const Error &error) {
    this->store.post("failure",
                     concat("rank ", getMember(getRank()), ": ", error.what()));
    fail(describeFailure("connecting with NCCL", error.what()));
  }
  watchdog = std::thread([this] { watch(); });
}

NcclTransport::~NcclTransport() { close(); }

void NcclTransport::connect() {
  Gpu::Scope scope(*lane->gpu);
  std::optional<std::string> id;
  if (getRank() == 0)
    store.post("id", Communicator::makeId(lane->nccl));
  awaitOnHost([&] { return (id = store.await("id")).has_value(); });
  communicator = std::make_unique<Communicator>(
      lane->nccl, id.value_or(""), getRank(), getRanks(),
      lane->gpu->getMultiprocessors() / kStreams);
  awaitOnHost([&] { return !communicator->isBusy(); });
}

/// Queueing takes microseconds, unless NCCL must first connect to a peer.
void NcclTransport::awaitOnHost(const std::function<bool()> &isDone) {
  PendingWait pendingWait;
  while (!isDone()) {
    if (Clock::now() - pendingWait.since < 10ms)
      std::this_thread::yield();
    else
      std::this_thread::sleep_for(1ms);
    checkPeers(pendingWait);
  }
}

std::optional<int> NcclTransport::findLateRank(uint64_t number) {
  for (int step = 1; step < std::min(getRanks(), kSuspects + 1); ++step) {
    int rank = (getRank() + step) % getRanks();
    std::optional<std::string> reached = store.read(concat("reached/", rank));
    if (!reached || std::stoull(*reached) < number)
      return rank;
  }
  return std::nullopt;
}

/// Throws if a peer has given up, or if it is time to.
void NcclTransport::checkPeers(PendingWait &pendingWait) {
  Seconds timeout = patience;
  Clock::time_point now = Clock::now();
  Seconds interval =
      std::min(kStoreInterval * std::max(getRanks() / kRanksPerInterval, 1.0),
               timeout / 4);
  if (now - pendingWait.lastLook < interval)
    return;
  pendingWait.lastLook = now;
  if (std::optional<std::string> reason = store.read("failure"))
    fail(*reason);
  if (pendingWait.number && !std::exchange(pendingWait.announced, true))
    store.post(concat("reached/", getRank()),
               std::to_string(*pendingWait.number));
  if (now - pendingWait.since < timeout)
    return;
  std::optional<int> late =
      pendingWait.number ? findLateRank(*pendingWait.number) : std::nullopt;
  // A rank that is nearer to the late one may be about to name it.
  if (!late && getRanks() > kSuspects + 1 &&
      now - pendingWait.since < timeout + 4 * interval)
    return;
  if (!late)
    fail("it did not end within ", timeout.count(),
         " s. A rank or the network ",
         "has stopped; set NCCL_DEBUG=WARN to see more, or raise `timeout`");
  if (!getGroup().isExcused || !getGroup().isExcused(getMember(*late)))
    fail(describeLateness(*late, timeout));
}

Transport::Ticket NcclTransport::enqueue(const std::string &label,
                                         std::optional<uint64_t> number,
                                         const std::function<void()> &call) {
  throwIfBroken(label);
  const Gpu &gpu = *lane->gpu;
  Gpu::Scope scope(gpu);
  try {
    Event(gpu, gpu.getCurrentStream()).precede(lane->stream);
    Event begun(gpu, lane->stream);
    call();
    awaitOnHost([&] { return !communicator->isBusy(); });
    Event ended(gpu, lane->stream);
    unawaited.emplace(++started, ended);
    std::scoped_lock lock(mutex);
    unfinished.push_back({started, label, number, begun, ended});
  } catch (const Error &error) {
    lane->breakDown({label, error.what()});
    // The work may be on the stream all the same, and has no ticket.
    abort(error.what());
    throwIfBroken(label);
  }
  return started;
}

Transport::Ticket NcclTransport::start(Transfer transfer) {
  return enqueue(transfer.label, collectives++, [&] {
    if (transfer.elements == 0)
      return;
    bool isShared = transfer.kind == proto::Collective::ALL_GATHER ||
                    transfer.kind == proto::Collective::REDUCE_SCATTER;
    if (Shares shares = divide(transfer);
        isShared && (shares.rows > 1 || !shares.isEven()))
      communicator->startByRows(transfer, shares, lane->stream);
    else
      communicator->start(transfer, lane->stream);
  });
}

Transport::Ticket NcclTransport::startGroup(std::vector<Message> messages,
                                            std::string label) {
  return enqueue(label, std::nullopt,
                 [&] { communicator->start(messages, lane->stream); });
}

void NcclTransport::wait(Ticket ticket, Seconds timeout) {
  patience = timeout;
  if (auto found = unawaited.find(ticket); found != unawaited.end()) {
    Gpu::Scope scope(*lane->gpu);
    found->second.precede(lane->gpu->getCurrentStream());
    unawaited.erase(unawaited.begin(), ++found);
  }
  reportLateFailure();
}

void NcclTransport::synchronize() {
  // The watchdog would see the end only at its next round.
  Gpu::Scope scope(*lane->gpu);
  while (!isBroken() && retireFinished())
    std::this_thread::sleep_for(50us);
  reportLateFailure();
}

void NcclTransport::reportLateFailure() { throwIfBroken("a collective"); }

void NcclTransport::throwIfBroken(const std::string &label) {
  if (std::optional<Lane::Failure> failure = lane->findFailure())
    fail(describeFailure(failure->label.empty() ? label : failure->label,
                         failure->reason));
}

/// Returns the oldest work that is left. A failure breaks the lane.
std::optional<NcclTransport::Work> NcclTransport::retireFinished() {
  std::scoped_lock lock(mutex);
  if (unfinished.empty())
    return std::nullopt;
  std::string label = unfinished.front().label;
  try {
    while (!unfinished.empty() && unfinished.front().ended.isReached())
      unfinished.pop_front();
    // After the events, since a collective that fails may also end.
    communicator->isBusy();
  } catch (const Error &error) {
    lane->breakDown({label, error.what()});
  }
  return unfinished.empty() ? std::nullopt : std::optional(unfinished.front());
}

void NcclTransport::watch() {
  Gpu::Scope scope(*lane->gpu);
  Ticket watched = 0;
  PendingWait pendingWait;
  while (!stopping && !isBroken()) {
    std::this_thread::sleep_for(kWatchInterval);
    std::optional<Work> work = retireFinished();
    try {
      // The clock does not run while the GPU is busy with earlier work.
      if (work && work->ticket == watched)
        checkPeers(pendingWait);
      else if (work && work->begun.isReached())
        std::tie(watched, pendingWait) =
            std::pair(work->ticket, PendingWait{work->number});
    } catch (const std::exception &error) {
      lane->breakDown({work ? work->label : "", error.what()});
    }
  }
  // Each communicator aborts on its own thread: one may have to wait for the
  // kernels of another to stop.
  if (std::optional<Lane::Failure> failure = lane->findFailure()) {
    if (!store.read("failure"))
      store.post("failure", failure->reason);
    communicator->abort();
  }
}

void NcclTransport::abort(const std::string &reason) {
  lane->breakDown({"", reason});
  if (!watchdog.joinable())
    return;
  watchdog.join();
  Gpu::Scope scope(*lane->gpu);
  try {
    Event(*lane->gpu, lane->stream).precede(lane->gpu->getCurrentStream());
  } catch (const Error &) {
    // A GPU that has failed runs nothing more.
    return;
  }
}

void NcclTransport::close() {
  if (!watchdog.joinable())
    return;
  Gpu::Scope scope(*lane->gpu);
  while (!isBroken() && retireFinished())
    std::this_thread::sleep_for(kWatchInterval);
  stopping = true;
  watchdog.join();
  try {
    communicator->startLeaving();
    auto deadline = Clock::now() + kFarewell;
    while (communicator->isBusy() && Clock::now() < deadline)
      std::this_thread::sleep_for(1ms);
    communicator->isBusy() ? communicator->abort() : communicator->leave();
  } catch (const Error &) {
    communicator->abort();
  }
}

} // namespace dsx
