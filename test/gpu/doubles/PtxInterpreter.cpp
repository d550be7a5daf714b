// Runs a grid, one block at a time, and each thread as far as the next shuffle
// or barrier. Every access is checked for its bounds and alignment.

#include "test/gpu/doubles/Ptx.h"

#include "runtime/program/Error.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

namespace dsx::doubles {
namespace {

constexpr size_t kWarp = 32;

struct Thread {
  std::vector<uint64_t> registers;
  std::vector<std::byte> local;
  int64_t next = 0;
  bool carry = false;
  /// The shuffle, barrier or return that it stands at.
  const Instruction *stop = nullptr;
};

/// The global memory that one instruction has touched over the whole grid.
struct Footprint {
  Extent allocation;
  uint64_t begin = ~uint64_t{0};
  uint64_t end = 0;
};

class Grid {
public:
  Grid(const Kernel &kernel, const Job &job)
      : kernel(kernel), job(job), footprints(kernel.code.size()) {}

  void run(int64_t blocks, int count, std::span<const uint64_t> parameters) {
    Thread start{kernel.registers, std::vector<std::byte>(kernel.localBytes),
                 kernel.entry};
    for (size_t index = 0; index < parameters.size(); ++index)
      start.registers[kernel.parameters[index]] = parameters[index];
    start.registers[Kernel::kBlocksRegister] = blocks;
    for (int64_t block = 0; block < blocks; ++block) {
      start.registers[Kernel::kBlockRegister] = block;
      threads.assign(count, start);
      for (int index = 0; index < count; ++index)
        threads[index].registers[Kernel::kThreadRegister] = index;
      shared.assign(kernel.sharedBytes, std::byte{0xff});
      runBlock();
    }
    for (size_t index = 0; index < footprints.size(); ++index)
      report(index);
  }

private:
  static bool allStandAt(std::span<const Thread> some, Opcode opcode) {
    return std::ranges::all_of(some, [&](const Thread &thread) {
      return thread.stop->opcode == opcode;
    });
  }

  void runBlock() {
    do {
      for (size_t first = 0; first < threads.size(); first += kWarp)
        runWarp(std::span(threads).subspan(
            first, std::min(kWarp, threads.size() - first)));
    } while (allStandAt(threads, Opcode::Bar));
    if (!allStandAt(threads, Opcode::Ret))
      fail(job.name, ": not all threads reached a barrier or a shuffle");
  }

  void runWarp(std::span<Thread> warp) {
    while (true) {
      for (Thread &thread : warp)
        runThread(thread);
      if (warp.size() < kWarp || !allStandAt(warp, Opcode::Shfl))
        return;
      auto read = [&](size_t lane, int operand) {
        return static_cast<uint32_t>(
            warp[lane].registers[warp[lane].stop->operands[operand]]);
      };
      std::array<uint32_t, kWarp> received{};
      for (size_t lane = 0; lane < kWarp; ++lane) {
        if (read(lane, 2) != kWarp - 1 || read(lane, 3) != ~uint32_t{0})
          fail(job.name, ": a shuffle does not span its whole warp");
        received[lane] = read((lane ^ read(lane, 1)) % kWarp, 0);
      }
      for (size_t lane = 0; lane < kWarp; ++lane)
        warp[lane].registers[warp[lane].stop->results[0]] = received[lane];
    }
  }

  void runThread(Thread &thread) {
    uint64_t *registers = thread.registers.data();
    while (true) {
      const Instruction &op = kernel.code[thread.next++];
      if (op.guard >= 0 && (registers[op.guard] & 1) != uint64_t{op.guardValue})
        continue;
      switch (op.opcode) {
      case Opcode::Call:
        registers[op.results[0]] = std::exchange(thread.next, op.offset);
        break;
      case Opcode::Bra:
        thread.next = op.offset;
        break;
      case Opcode::Ret:
        if (!op.operands.empty()) {
          thread.next = static_cast<int64_t>(registers[op.operands[0]]);
          break;
        }
        [[fallthrough]];
      case Opcode::Bar:
      case Opcode::Shfl:
        thread.stop = &op;
        return;
      case Opcode::Mov:
      case Opcode::Cvta:
        move(op, registers);
        break;
      case Opcode::Ld:
      case Opcode::St:
        access(op, thread);
        break;
      default:
        std::array<uint64_t, 4> values{};
        for (size_t index = 0; index < op.operands.size(); ++index)
          values.at(index) = registers[op.operands[index]];
        registers[op.results[0]] = compute(op, values.data(), thread.carry);
      }
    }
  }

  /// A vector on either side packs or unpacks, the first part lowest.
  static void move(const Instruction &op, uint64_t *registers) {
    Type part{Type::Kind::Unsigned,
              op.type.bits / static_cast<int>(op.operands.size())};
    uint64_t bits = 0;
    for (size_t index = 0; index < op.operands.size(); ++index)
      bits |= extend(registers[op.operands[index]], part) << index * part.bits;
    for (size_t index = 0; index < op.results.size(); ++index)
      registers[op.results[index]] =
          bits >> index * op.type.bits / op.results.size();
  }

  void access(const Instruction &op, Thread &thread) {
    bool stores = op.opcode == Opcode::St;
    std::span<const int> values =
        stores ? std::span(op.operands).subspan(1) : op.results;
    size_t width = op.type.bits / 8;
    std::byte *data = locate(op, thread, width * values.size());
    for (int index : values) {
      uint64_t &value = thread.registers[index];
      stores ? std::memcpy(data, &value, width)
             : std::memcpy(&value, data, width);
      value = stores ? value : extend(value, op.type);
      data += width;
    }
  }

  std::byte *locate(const Instruction &op, Thread &thread, uint64_t bytes) {
    uint64_t address = thread.registers[op.operands[0]] + op.offset;
    if (address % bytes != 0)
      fail(job.name, ": an access is not aligned");
    if (op.has(Modifier::Shared) || op.has(Modifier::Local)) {
      std::vector<std::byte> &memory =
          op.has(Modifier::Shared) ? shared : thread.local;
      if (address >= memory.size() || address + bytes > memory.size())
        fail(job.name, ": an access leaves shared or local memory");
      return memory.data() + address;
    }
    size_t index = &op - kernel.code.data();
    Footprint &print = footprints[index];
    if (address < print.allocation.begin ||
        address + bytes > print.allocation.end) {
      report(index);
      job.touch(address, static_cast<int64_t>(bytes), op.opcode == Opcode::St);
      print = {findAllocation(job.mark.stream->device, address)};
    }
    print.begin = std::min(print.begin, address);
    print.end = std::max(print.end, address + bytes);
    return print.allocation.data + (address - print.allocation.begin);
  }

  void report(size_t index) const {
    if (const Footprint &print = footprints[index]; print.end != 0)
      job.touch(print.begin, static_cast<int64_t>(print.end - print.begin),
                kernel.code[index].opcode == Opcode::St);
  }

  const Kernel &kernel;
  const Job &job;
  std::vector<Footprint> footprints;
  std::vector<Thread> threads;
  std::vector<std::byte> shared;
};

} // namespace

void runKernel(const Kernel &kernel, int64_t blocks, int threads,
               std::span<const uint64_t> parameters, const Job &job) {
  Grid(kernel, job).run(blocks, threads, parameters);
}

} // namespace dsx::doubles
