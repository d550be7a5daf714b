// A list scheduler that puts a matmul between the start of a collective and
// its wait wherever one can stand there. It looks at no sizes, so ranks that
// compile apart order their collectives alike.

#include "passes/Passes.h"
#include "passes/analysis/Costs.h"

#include "llvm/ADT/SetVector.h"

#include <deque>

using namespace mlir;

namespace dsx {

#define GEN_PASS_DEF_OVERLAPACTIVATIONS
#include "passes/Passes.h.inc"

namespace {

/// How many collectives ahead it looks. Three are a layer's queries, keys and
/// values; more would hold more memory.
constexpr size_t window = 3;

bool isStart(Operation *op) { return op->hasAttr("activation"); }

bool carriesTokens(Operation *start) { return start->getNumOperands() > 1; }

/// The host waits for these, and so would for any matmul beside them.
bool carriesCounts(Operation *start) {
  return start->getAttr("axis") ==
             StringAttr::get(start->getContext(), expertAxis) &&
         isa<IntegerType>(elementOf(start->getOperand(0)));
}

/// The collective of activations that `op` waits for, or null.
Operation *findAwaited(Operation *op) {
  auto wait = dyn_cast<WaitOp>(op);
  Operation *start = wait ? wait.getToken().getDefiningOp() : nullptr;
  return start && isStart(start) ? start : nullptr;
}

/// Ranks with different batches have agreed on the order of these.
bool keepsOrder(Operation *op) {
  if (isStart(op))
    return !sharesBatch(op->getAttrOfType<StringAttr>("axis"));
  return !isPure(op) && !findAwaited(op) && !isa<SaveOp>(op);
}

class Scheduler {
public:
  explicit Scheduler(Block &body) : body(body) {
    std::optional<size_t> ordered;
    DenseMap<int64_t, size_t> measures;
    for (auto [index, op] : llvm::enumerate(body)) {
      numbers[&op] = index;
      Node &node = nodes.emplace_back(Node{&op, {}});
      for (Value operand : op.getOperands())
        node.needs.push_back(numbers.at(operand.getDefiningOp()));
      if (keepsOrder(&op))
        if (std::optional<size_t> before = std::exchange(ordered, index))
          node.needs.push_back(*before);
      // The first op with a measured size is the one that measures it.
      for (Type type : op.getResultTypes())
        if (auto tensor = dyn_cast<TensorType>(type))
          if (std::optional<int64_t> size = tensor.findMeasured())
            if (auto [first, fresh] = measures.try_emplace(*size, index);
                first->second != index)
              node.needs.push_back(first->second);
      if (isStart(&op))
        starts.push_back(index);
    }
  }

  void run() {
    if (starts.empty())
      return;
    while (!starts.empty())
      if (!approachStart() && !fill())
        inFlight.pop_front();
    if (llvm::any_of(inFlight, carriesTokens))
      fill();
    for (size_t index = 0; index < nodes.size(); ++index)
      emit(index);
  }

private:
  struct Node {
    Operation *op;
    SmallVector<size_t> needs;
    bool done = false;
  };

  /// What is left to do for `goal`, in order and ending with it; nothing if
  /// that `avoids` one of the ops, or includes another collective's start.
  std::optional<SmallVector<size_t>>
  findCone(size_t goal, function_ref<bool(Operation *)> avoids) {
    llvm::SetVector<size_t> cone;
    cone.insert(goal);
    for (size_t next = 0; next < cone.size(); ++next) {
      Operation *op = nodes[cone[next]].op;
      if (avoids(op) || (next > 0 && isStart(op)))
        return std::nullopt;
      for (size_t need : nodes[cone[next]].needs)
        if (!nodes[need].done)
          cone.insert(need);
    }
    SmallVector<size_t> sorted(cone.getArrayRef());
    llvm::sort(sorted);
    return sorted;
  }

  /// The same, if it waits for nothing that has only just started.
  std::optional<SmallVector<size_t>> findReadyCone(size_t goal) {
    return findCone(goal, [&](Operation *op) {
      return llvm::is_contained(inFlight, findAwaited(op));
    });
  }

  ArrayRef<size_t> getWindow() const {
    return ArrayRef(starts).take_front(window);
  }

  void emit(size_t index) {
    Node &node = nodes[index];
    if (std::exchange(node.done, true))
      return;
    node.op->moveBefore(&body, body.end());
    if (isHeavy(node.op))
      inFlight.clear();
    if (isStart(node.op)) {
      if (!carriesCounts(node.op))
        inFlight.push_back(node.op);
      llvm::erase(starts, index);
    }
    while (earliest < nodes.size() && nodes[earliest].done)
      ++earliest;
  }

  /// Takes a step towards the start that needs the fewest matmuls.
  bool approachStart() {
    auto countHeavy = [&](ArrayRef<size_t> cone) {
      return llvm::count_if(
          cone, [&](size_t index) { return isHeavy(nodes[index].op); });
    };
    std::optional<SmallVector<size_t>> best;
    for (size_t start : getWindow())
      if (auto cone = findReadyCone(start);
          cone && (!best || countHeavy(*cone) < countHeavy(*best)))
        best = std::move(cone);
    if (!best)
      return false;
    for (size_t index : *best) {
      bool frees = isHeavy(nodes[index].op) && !inFlight.empty();
      emit(index);
      if (frees)
        return true;
    }
    catchUp(best->back());
    return true;
  }

  /// Runs what was passed over on the way to a start, such as the gradients of
  /// weights, unless one of the next starts is about to ask for it.
  void catchUp(size_t end) {
    DenseSet<size_t> claimed;
    for (size_t start : getWindow()) {
      end = std::min(end, start);
      if (auto cone = findCone(start, [](Operation *) { return false; }))
        claimed.insert_range(*cone);
    }
    for (size_t index = earliest; index < end; ++index)
      if (!claimed.contains(index) &&
          !llvm::is_contained(inFlight, findAwaited(nodes[index].op)) &&
          llvm::all_of(nodes[index].needs,
                       [&](size_t need) { return nodes[need].done; }))
        emit(index);
  }

  /// Runs any matmul that need not wait.
  bool fill() {
    // Shared experts may come after the last of the tokens' trips.
    bool looksToEnd =
        starts.size() < window && llvm::any_of(inFlight, carriesTokens);
    size_t end = looksToEnd ? nodes.size() : getWindow().back();
    for (size_t index = earliest; index < end; ++index) {
      if (nodes[index].done || !isHeavy(nodes[index].op))
        continue;
      if (auto cone = findReadyCone(index)) {
        for (size_t each : *cone)
          emit(each);
        return true;
      }
    }
    return false;
  }

  Block &body;
  std::vector<Node> nodes;
  DenseMap<Operation *, size_t> numbers;
  /// Those that are yet to come.
  SmallVector<size_t> starts;
  /// The collectives that have started since the last matmul.
  std::deque<Operation *> inFlight;
  size_t earliest = 0;
};

struct OverlapActivationsPass
    : impl::OverlapActivationsBase<OverlapActivationsPass> {
  void runOnOperation() override {
    for (FuncOp function : getOperation().getOps<FuncOp>())
      Scheduler(*function.getBody()).run();
  }
};

} // namespace
} // namespace dsx
