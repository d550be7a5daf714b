// Queues collectives, turns them into a link's steps and watches the clock.

#include "runtime/transport/Transport.h"

#include "runtime/program/Error.h"
#include "runtime/program/Sizes.h"

#include <cstring>

using namespace std::chrono_literals;

namespace dsx {

Transport::Transport(std::unique_ptr<Link> link, TransportOptions options)
    : link(std::move(link)), options(std::move(options)) {
  if (std::ssize(this->options.members) != getRanks())
    fail("a transport of ", getRanks(), " ranks was given ",
         this->options.members.size(), " members");
  if (this->options.worker)
    worker = std::thread([this] { work(); });
  else
    watch.onIdle = [this] { checkDeadline(); };
}

Transport::~Transport() {
  std::unique_lock lock(mutex);
  bool unfinished = !queue.empty();
  stopping = true;
  lock.unlock();
  if (unfinished)
    breakLink(concat("rank ", getMember(getRank()), " left"));
  changed.notify_all();
  if (worker.joinable())
    worker.join();
}

std::vector<int64_t> Transport::divide(const Transfer &transfer) const {
  int64_t ranks = getRanks();
  // A broadcast is a gather in which the first rank owns everything.
  int64_t piece = transfer.kind == proto::Collective::BROADCAST
                      ? transfer.elements
                      : (transfer.elements + ranks - 1) / ranks;
  std::vector<int64_t> bounds(ranks + 1);
  for (int64_t rank = 0; rank <= ranks; ++rank)
    bounds[rank] = std::min(rank * piece, transfer.elements) *
                   getElementBytes(transfer.type);
  return bounds;
}

int64_t Transport::countBytesSent(const Transfer &transfer) const {
  std::vector<int64_t> bounds = divide(transfer);
  int64_t own = bounds[getRank() + 1] - bounds[getRank()];
  int64_t gathering = own * (getRanks() - 1);
  int64_t reducing = bounds.back() - own;
  if (transfer.kind == proto::Collective::ALL_REDUCE)
    return reducing + gathering;
  return transfer.kind == proto::Collective::REDUCE_SCATTER ? reducing
                                                            : gathering;
}

void Transport::perform(const Transfer &transfer) {
  std::vector<int64_t> bounds = divide(transfer);
  int64_t ownBytes = bounds[getRank() + 1] - bounds[getRank()];
  bool scatters = transfer.kind == proto::Collective::REDUCE_SCATTER;
  bool reduces = scatters || transfer.kind == proto::Collective::ALL_REDUCE;
  std::byte *own = transfer.output + (scatters ? 0 : bounds[getRank()]);
  if (reduces && getRanks() > 1)
    link->reduce(transfer.input, own, bounds, transfer.type, watch);
  else if (transfer.input && transfer.input != own && ownBytes > 0)
    std::memcpy(own, transfer.input, ownBytes);
  if (!scatters && getRanks() > 1)
    link->gather(transfer.output, bounds, watch);
}

void Transport::runNext(std::unique_lock<std::mutex> &lock) {
  const Transfer &transfer = queue.front();
  running = true;
  lock.unlock();
  std::string problem;
  try {
    perform(transfer);
  } catch (const PeerLost &lost) {
    problem = concat("rank ", getMember(lost.peer), " has exited or failed");
  } catch (const std::exception &error) {
    problem = error.what();
  }
  if (!problem.empty())
    breakLink(problem);
  lock.lock();
  running = false;
  if (problem.empty()) {
    queue.pop_front();
    ++finished;
  }
  changed.notify_all();
}

void Transport::work() {
  std::unique_lock lock(mutex);
  while (true) {
    changed.wait(
        lock, [&] { return stopping || (!queue.empty() && failure.empty()); });
    if (stopping)
      return;
    runNext(lock);
  }
}

Transport::Ticket Transport::start(Transfer transfer) {
  std::scoped_lock lock(mutex);
  queue.push_back(std::move(transfer));
  changed.notify_all();
  return ++started;
}

void Transport::checkDeadline() {
  if (std::chrono::steady_clock::now() - waitingSince < patience + extension)
    return;
  int member = getMember(watch.awaited);
  if (options.isExcused && options.isExcused(member)) {
    extension += 500ms;
    return;
  }
  breakLink(concat("rank ", member, " did not arrive within ", patience.count(),
                   " s. All ranks must make the same calls; if it is merely ",
                   "slow, raise `timeout`"));
}

void Transport::wait(Ticket ticket, Seconds timeout) {
  waitingSince = std::chrono::steady_clock::now();
  patience = timeout;
  extension = {};
  std::unique_lock lock(mutex);
  auto isOver = [&] {
    return finished >= ticket || (!failure.empty() && !running);
  };
  while (!isOver()) {
    if (!options.worker) {
      runNext(lock);
    } else if (!changed.wait_for(lock, 20ms, isOver)) {
      lock.unlock();
      checkDeadline();
      lock.lock();
    }
  }
  if (finished >= ticket)
    return;
  std::string label = queue.empty() ? "a collective" : queue.front().label;
  fail(label, " failed on rank ", getMember(getRank()), ": ", failure);
}

void Transport::breakLink(const std::string &reason) {
  {
    std::scoped_lock lock(mutex);
    if (!failure.empty())
      return;
    // The first cause is the one worth hearing, even if it was a peer's.
    failure = link->findCloseReason();
    if (failure.empty())
      failure = reason;
  }
  link->close(reason);
}

void Transport::abort(const std::string &reason) {
  breakLink(reason);
  std::unique_lock lock(mutex);
  changed.wait(lock, [&] { return !running; });
  queue.clear();
}

bool Transport::isBroken() {
  std::scoped_lock lock(mutex);
  return !failure.empty() || !link->findCloseReason().empty();
}

} // namespace dsx
