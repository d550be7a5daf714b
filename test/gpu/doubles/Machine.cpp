// Keeps the streams, the memory, and who has touched it.

#include "test/gpu/doubles/Machine.h"

#include "runtime/program/Error.h"
#include "test/gpu/doubles/Controls.h"

#include <algorithm>
#include <thread>
#include <utility>
#include <vector>

namespace dsx::doubles {
namespace {

constexpr int64_t kBlockAlignment = 512;

struct Access {
  const Stream *stream;
  uint64_t job;
  uint64_t begin;
  uint64_t end;
  bool writes;
  std::string name;
};

struct Block {
  Stream *stream;
  /// What was asked for. The data is rounded up.
  int64_t bytes;
  std::vector<std::byte> data;
  std::vector<Access> history;
};

struct Machine {
  std::recursive_mutex mutex;
  std::vector<Stream *> streams;
  std::map<int, Stream *> defaults;
  std::map<uint64_t, Block> blocks;
  std::multimap<std::pair<Stream *, int64_t>, uint64_t> spare;
  /// No host's address has this bit.
  uint64_t nextAddress = uint64_t{1} << 62;
  /// What the host has waited for.
  Mark waited;
  std::string fault;
  std::atomic<int64_t> synchronizations = 0;
};

/// Never destroyed, since the streams' threads outlive `main`.
Machine &machine = *new Machine;

void merge(Mark &into, const Mark &other) {
  for (auto [stream, job] : other.seen)
    into.seen[stream] = std::max(into.seen[stream], job);
}

uint64_t getLastJob(const Mark &mark, const Stream *stream) {
  auto found = mark.seen.find(stream);
  return found == mark.seen.end() ? 0 : found->second;
}

} // namespace

bool Mark::isReached() const {
  return !stream || stream->hasDone(getLastJob(*this, stream));
}

Stream::Stream(int device) : device(device), last{this, {}} {
  std::scoped_lock lock(machine.mutex);
  machine.streams.push_back(this);
  std::thread([this] { serve(); }).detach();
}

Stream &Stream::getDefault(int device) {
  std::scoped_lock lock(machine.mutex);
  Stream *&stream = machine.defaults[device];
  if (!stream)
    stream = new Stream(device);
  return *stream;
}

void Stream::serve() {
  std::unique_lock lock(mutex);
  while (true) {
    changed.wait(lock, [&] { return !queue.empty(); });
    std::function<void()> next = std::move(queue.front());
    queue.pop_front();
    lock.unlock();
    try {
      std::exchange(next, nullptr)();
    } catch (const std::exception &error) {
      noteFault(error.what());
    }
    lock.lock();
    ++done;
    changed.notify_all();
  }
}

void Stream::push(std::string name, std::function<void(const Job &)> work) {
  std::scoped_lock lock(machine.mutex, mutex);
  merge(last, machine.waited);
  ++last.seen[this];
  queue.emplace_back([job = Job{std::move(name), last},
                      work = std::move(work)] { work(job); });
  changed.notify_all();
}

Mark Stream::getMark() {
  std::scoped_lock lock(mutex);
  return last;
}

void Stream::follow(const Mark &other) {
  push("a wait", [other](const Job &) { block(other); });
  std::scoped_lock lock(mutex);
  merge(last, other);
}

void block(const Mark &mark) {
  if (!mark.stream)
    return;
  std::unique_lock lock(mark.stream->mutex);
  mark.stream->changed.wait(lock, [&] { return mark.isReached(); });
}

void countSynchronization() { ++machine.synchronizations; }

void synchronize(const Mark &mark) {
  countSynchronization();
  block(mark);
  std::scoped_lock lock(machine.mutex);
  merge(machine.waited, mark);
}

void synchronizeDevice(int device) {
  std::unique_lock lock(machine.mutex);
  std::vector<Stream *> streams = machine.streams;
  lock.unlock();
  for (Stream *stream : streams)
    if (stream->device == device)
      synchronize(stream->getMark());
}

uint64_t allocate(Stream &stream, int64_t bytes) {
  if (bytes == 0)
    return 0;
  int64_t size =
      (bytes + kBlockAlignment - 1) / kBlockAlignment * kBlockAlignment;
  std::scoped_lock lock(machine.mutex);
  if (auto spare = machine.spare.extract({&stream, size})) {
    // Queued work may still use all that the last owner had.
    Block &block = machine.blocks.at(spare.mapped());
    block.bytes = std::max(block.bytes, bytes);
    return spare.mapped();
  }
  uint64_t address = machine.nextAddress;
  machine.nextAddress += size + kBlockAlignment;
  machine.blocks[address] = {
      &stream, bytes, std::vector(size, std::byte{0xff}), {}};
  return address;
}

void release(uint64_t address) {
  std::scoped_lock lock(machine.mutex);
  if (auto found = machine.blocks.find(address); found != machine.blocks.end())
    machine.spare.insert(
        {{found->second.stream, found->second.data.size()}, address});
}

Extent findAllocation(int device, uint64_t address) {
  std::scoped_lock lock(machine.mutex);
  auto next = machine.blocks.upper_bound(address);
  if (next == machine.blocks.begin())
    return {};
  auto &[begin, block] = *std::prev(next);
  if (address >= begin + block.bytes || block.stream->device != device)
    return {};
  return {begin, begin + block.bytes, block.data.data()};
}

std::byte *Job::touch(uint64_t address, int64_t bytes, bool writes) const {
  if (bytes == 0)
    return nullptr;
  std::scoped_lock lock(machine.mutex);
  Extent extent = findAllocation(mark.stream->device, address);
  uint64_t end = address + bytes;
  if (end > extent.end)
    fail(name, " accesses memory that is not allocated on its device");
  std::vector<Access> &history = machine.blocks.at(extent.begin).history;
  for (const Access &other : history)
    if (other.job > getLastJob(mark, other.stream) &&
        (writes || other.writes) && other.begin < end && address < other.end)
      noteFault(concat("race between ", other.name, " and ", name));
  // Whatever races with an access that this one covers also races with this.
  std::erase_if(history, [&](const Access &other) {
    return other.job <= getLastJob(mark, other.stream) &&
           (writes || !other.writes) && address <= other.begin &&
           other.end <= end;
  });
  history.push_back(
      {mark.stream, getLastJob(mark, mark.stream), address, end, writes, name});
  return extent.data + (address - extent.begin);
}

void noteFault(const std::string &what) {
  std::scoped_lock lock(machine.mutex);
  if (machine.fault.empty())
    machine.fault = what;
}

} // namespace dsx::doubles

using namespace dsx::doubles;

const char *dsxTakeGpuFault() {
  static std::string taken;
  std::unique_lock lock(machine.mutex);
  std::vector<Stream *> streams = machine.streams;
  lock.unlock();
  for (Stream *stream : streams)
    block(stream->getMark());
  lock.lock();
  for (Stream *stream : streams)
    merge(machine.waited, stream->getMark());
  taken = std::exchange(machine.fault, "");
  return taken.c_str();
}

int64_t dsxCountSynchronizations() { return machine.synchronizations; }
