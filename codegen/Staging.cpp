// Positions here are those of the instructions before any move is added. A move
// at a position comes just before that instruction.

#include "codegen/Assembler.h"

#include "llvm/ADT/MapVector.h"

#include <map>

using namespace mlir;

namespace dsx {
namespace {

using When = std::optional<int32_t>;

struct Use {
  int operand;
  /// A collective's use lasts until its wait.
  int first, last;
  When when;
};

When findWhen(const proto::Instruction &instruction) {
  return instruction.has_when() ? When(instruction.when()) : std::nullopt;
}

/// The condition that all of some uses have, if there is one.
template <typename Uses>
When findCommon(Uses uses) {
  auto conditions =
      llvm::map_range(uses, [](const Use &use) { return use.when; });
  return llvm::all_equal(conditions) ? *conditions.begin() : std::nullopt;
}

class Stager {
public:
  Stager(proto::Function &function, Operands &operands,
         std::deque<Storage> &storages)
      : function(function), operands(operands), storages(storages),
        updates(function.name() == "update"), lead(updates ? 1 : 2),
        pause(updates ? 3 : 16) {}

  void run() {
    for (auto &[storage, all] : listUses()) {
      ArrayRef<Use> uses = all;
      for (bool isFirst = true; !uses.empty(); isFirst = false) {
        size_t count = 1;
        int end = uses.front().last;
        for (; count < uses.size() &&
               countWork(uses[count].first) - countWork(end) <= pause;
             ++count)
          end = std::max(end, uses[count].last);
        stage(storage, uses.take_front(count), end, isFirst);
        uses = uses.drop_front(count);
      }
    }
    insertMoves();
  }

private:
  /// In the order that they take at one position: room is given up first, and a
  /// wait comes after all that it could hold up.
  enum class Step : uint8_t { StartStore, AwaitStore, StartFetch, AwaitFetch };

  struct Move {
    size_t from, to;
    When when;
    std::string source, module;
    int instruction = 0;
  };

  /// In the order of first use, which moves at one position then start in.
  llvm::MapVector<size_t, SmallVector<Use>> listUses() {
    DenseMap<int, int> waits;
    for (auto [index, instruction] : llvm::enumerate(function.instructions()))
      if (instruction.has_wait())
        waits[instruction.wait().instruction()] = static_cast<int>(index);
    llvm::MapVector<size_t, SmallVector<Use>> uses;
    for (int index = 0; index < function.instructions_size(); ++index) {
      const proto::Instruction &instruction = function.instructions(index);
      bool works = instruction.has_matmul() || instruction.has_attention() ||
                   instruction.has_experts() || instruction.has_scan() ||
                   instruction.has_dispatch();
      for (const auto *list : {&instruction.inputs(), &instruction.outputs()}) {
        for (int operand : *list) {
          size_t storage = operands[operand].first.buffer;
          if (!storages[storage].offloaded)
            continue;
          uses[storage].push_back({operand, index,
                                   waits.lookup_or(index, index),
                                   findWhen(instruction)});
          works |= updates;
        }
      }
      if (works)
        work.push_back(index);
    }
    return uses;
  }

  /// The long instructions before a position.
  int countWork(int position) const {
    return static_cast<int>(llvm::lower_bound(work, position) - work.begin());
  }

  /// One stay in the arena, for `uses`, of which the last is over at `end`.
  void stage(size_t home, ArrayRef<Use> uses, int end, bool isFirst) {
    size_t room = storages.size();
    storages.push_back({storages[home].type});
    for (const Use &use : uses)
      operands[use.operand].first.buffer = room;
    auto writes = llvm::filter_to_vector(
        uses, [&](const Use &use) { return operands[use.operand].second; });
    const Storage &storage = storages[home];
    const proto::Instruction &user = function.instructions(uses.front().first);

    When stores = writes.empty() ? std::nullopt : findCommon(ArrayRef(writes));
    // A store under another condition than a write would write back what was
    // never set.
    bool isSafe = llvm::all_of(
        writes, [&](const Use &use) { return use.when == stores; });
    bool trustsStorage = isFirst && isSafe;
    if (storage.filled || !trustsStorage) {
      int first = uses.front().first, early = countWork(first) - lead;
      When when = trustsStorage && storage.filledWhen ? storage.filledWhen
                                                      : findCommon(uses);
      steps.emplace(std::pair(early < 0 ? 0 : work[early], Step::StartFetch),
                    moves.size());
      steps.emplace(std::pair(first, Step::AwaitFetch), moves.size());
      moves.push_back({home, room, when, user.source(), user.module()});
    }
    if (writes.empty())
      return;
    size_t late = countWork(end + 1) + lead - 1;
    steps.emplace(std::pair(end + 1, Step::StartStore), moves.size());
    steps.emplace(std::pair(late < work.size() ? work[late] + 1
                                               : function.instructions_size(),
                            Step::AwaitStore),
                  moves.size());
    moves.push_back({room, home, stores, user.source(), user.module()});
  }

  void add(Move &move, Step step) {
    proto::Instruction &instruction = *function.add_instructions();
    instruction.set_source(move.source);
    instruction.set_module(move.module);
    if (move.when)
      instruction.set_when(*move.when);
    if (step == Step::AwaitFetch || step == Step::AwaitStore)
      return instruction.mutable_wait()->set_instruction(move.instruction);
    move.instruction = function.instructions_size() - 1;
    instruction.mutable_move();
    instruction.add_inputs(static_cast<int32_t>(operands.size()));
    operands.emplace_back(Strided::dense(move.from, storages[move.from].type),
                          false);
    instruction.add_outputs(static_cast<int32_t>(operands.size()));
    operands.emplace_back(Strided::dense(move.to, storages[move.to].type),
                          true);
  }

  void insertMoves() {
    google::protobuf::RepeatedPtrField<proto::Instruction> old;
    old.Swap(function.mutable_instructions());
    std::vector<int> numbers;
    auto next = steps.begin();
    for (int position = 0;; ++position) {
      for (; next != steps.end() && next->first.first == position; ++next)
        add(moves[next->second], next->first.second);
      if (position == old.size())
        return;
      numbers.push_back(function.instructions_size());
      proto::Instruction &instruction = *function.add_instructions() =
          std::move(old[position]);
      if (instruction.has_wait())
        instruction.mutable_wait()->set_instruction(
            numbers[instruction.wait().instruction()]);
    }
  }

  proto::Function &function;
  Operands &operands;
  std::deque<Storage> &storages;
  /// An update has no matmuls; its kernels are what moves hide under.
  bool updates;
  /// In long instructions: how many a move runs beside, and how many may pass
  /// between two uses that share one stay.
  int lead, pause;
  std::vector<int> work;
  std::vector<Move> moves;
  std::multimap<std::pair<int, Step>, size_t> steps;
};

} // namespace

void stageOffloaded(proto::Function &function, Operands &operands,
                    std::deque<Storage> &storages) {
  if (llvm::any_of(storages,
                   [](const Storage &storage) { return storage.offloaded; }))
    Stager(function, operands, storages).run();
}

} // namespace dsx
