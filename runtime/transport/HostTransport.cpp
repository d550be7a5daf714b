// Queues collectives, turns them into a link's steps and watches the clock.

#include "runtime/transport/HostTransport.h"

#include "runtime/program/Error.h"

#include <cstring>
#include <utility>

using namespace std::chrono_literals;

namespace dsx {

Seconds findStoreInterval(Seconds timeout) {
  return std::min<Seconds>(timeout / 4, 10s);
}

HostTransport::HostTransport(std::unique_ptr<Link> link, Group group,
                             bool worker, WaitLog log)
    : Transport(std::move(group)), link(std::move(link)), log(std::move(log)) {
  if (this->link->ranks != getRanks() || this->link->rank != getRank())
    fail("a transport of ", this->link->ranks, " ranks was given ", getRanks(),
         " members");
  if (worker)
    this->worker = std::thread([this] { work(); });
  else
    watch.onIdle = [this] { checkDeadline(); };
}

HostTransport::~HostTransport() {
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

void HostTransport::perform(const Transfer &transfer) {
  Shares shares = divide(transfer);
  int64_t ownBytes = shares.getBytes(getRank());
  bool scatters = transfer.kind == proto::Collective::REDUCE_SCATTER;
  std::byte *own = transfer.output + (scatters ? 0 : shares.bounds[getRank()]);
  Summation how{transfer.type, transfer.scale, transfer.adds};
  const std::byte *piece = transfer.input == own ? nullptr : transfer.input;
  if (getRanks() > 1) {
    if (scatters)
      link->reduce(transfer.input, own, shares, how, watch);
    else if (transfer.kind == proto::Collective::ALL_REDUCE)
      link->allReduce(transfer.input, transfer.output, shares, how, watch);
    else
      link->gather(piece, transfer.output, shares, watch);
  } else if (scatters) {
    addTerms(how, {&transfer.input, 1}, own, ownBytes);
  } else if (piece && ownBytes > 0) {
    std::memcpy(own, piece, ownBytes);
  }
}

void HostTransport::runNext(std::unique_lock<std::mutex> &lock) {
  const Job &job = queue.front();
  running = true;
  lock.unlock();
  std::string problem;
  try {
    job.run();
  } catch (const PeerLost &lost) {
    problem = concat("rank ", getMember(lost.peer),
                     " has exited or failed. If it ran out of data, give all "
                     "ranks the same number of batches");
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

void HostTransport::work() {
  std::unique_lock lock(mutex);
  while (true) {
    changed.wait(
        lock, [&] { return stopping || (!queue.empty() && failure.empty()); });
    if (stopping)
      return;
    runNext(lock);
  }
}

Transport::Ticket HostTransport::start(Transfer transfer) {
  std::string label = transfer.label;
  return enqueue({std::move(label), [this, transfer = std::move(transfer)] {
                    perform(transfer);
                  }});
}

Transport::Ticket HostTransport::startGroup(std::vector<Message> messages,
                                            std::string label) {
  return enqueue({std::move(label), [this, messages = std::move(messages)] {
                    link->exchange(messages, watch);
                  }});
}

Transport::Ticket HostTransport::enqueue(Job job) {
  std::scoped_lock lock(mutex);
  queue.push_back(std::move(job));
  changed.notify_all();
  return ++started;
}

void HostTransport::checkDeadline() {
  Seconds waited = std::chrono::steady_clock::now() - waitingSince;
  int late = watch.awaited;
  if (log.announce && waited >= nextEntry) {
    // Long enough for clocks that differ, and over before a later wait's end.
    log.announce(late, 0.75 * patience.count());
    nextEntry = waited + findStoreInterval(patience);
  }
  // After a long wait for one peer, the next may not have had its turn.
  if (std::exchange(lastAwaited, late) != late || waited < nextVerdict)
    return;
  if (log.trace)
    late = log.trace(late);
  if (getGroup().isExcused && getGroup().isExcused(getMember(late)))
    nextVerdict = waited + findStoreInterval(patience);
  // It may have just come, and be yet to note that it waits for another.
  else if (log.trace && std::exchange(suspect, late) != late)
    nextVerdict = waited + 1.5 * findStoreInterval(patience);
  else
    breakLink(describeLateness(late, patience));
}

void HostTransport::wait(Ticket ticket, Seconds timeout) {
  waitingSince = std::chrono::steady_clock::now();
  patience = nextVerdict = timeout;
  nextEntry = findStoreInterval(timeout);
  suspect = -1;
  std::unique_lock lock(mutex);
  auto isOver = [&] {
    return finished >= ticket || (!failure.empty() && !running);
  };
  auto findPause = [&] {
    Seconds next =
        log.announce ? std::min(nextEntry, nextVerdict) : nextVerdict;
    return std::max<Seconds>(
        waitingSince + next - std::chrono::steady_clock::now(), 20ms);
  };
  while (!isOver()) {
    if (!worker.joinable()) {
      runNext(lock);
    } else if (!changed.wait_for(lock, findPause(), isOver)) {
      lock.unlock();
      checkDeadline();
      lock.lock();
    }
  }
  if (finished >= ticket)
    return;
  std::string label = queue.empty() ? "a collective" : queue.front().label;
  fail(describeFailure(label, failure));
}

void HostTransport::breakLink(const std::string &reason) {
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
  changed.notify_all();
}

void HostTransport::abort(const std::string &reason) {
  breakLink(reason);
  std::unique_lock lock(mutex);
  changed.wait(lock, [&] { return !running; });
  queue.clear();
}

bool HostTransport::isBroken() {
  std::scoped_lock lock(mutex);
  return !failure.empty() || !link->findCloseReason().empty();
}

} // namespace dsx
