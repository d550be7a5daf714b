// Adds up a program's bindings and arenas, on the rank whose pieces are
// largest.

#include "runtime/program/MemoryUsage.h"

#include "runtime/program/ArenaPlanner.h"
#include "runtime/program/Error.h"
#include "runtime/program/OpCost.h"
#include "runtime/program/ScanSpan.h"
#include "runtime/program/Sizes.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace dsx {
namespace {

using proto::Binding;

void grow(int64_t &sum, int64_t term) { sum = addSizes(sum, term); }

/// The memory of one place in the pipeline.
class Account {
public:
  Account(const SizedProgram &sized, int rank)
      : sized(sized), program(sized.program), interface(program.interface()),
        sizes(sized.sizes), rank(rank) {}

  MemoryUsage count(bool accumulates) {
    countBuckets();
    int64_t scratch = 0;
    for (const proto::Function &function : program.functions()) {
      if (function.has_pipeline_rank() && function.pipeline_rank() != rank)
        continue;
      memory.temporaries = std::max(
          memory.temporaries, planArena(findLifetimes(function, sizes)).bytes);
      for (const proto::Instruction &instruction : function.instructions())
        scratch = std::max(scratch, countScratch(function, instruction));
    }
    grow(memory.passing, scratch);
    countBindings(accumulates);
    // An update runs between steps.
    memory.passing = std::max(memory.passing, interface.extras().scratch());
    // So that callers may add the parts up.
    addSizes(addSizes(addSizes(memory.state, memory.saved), memory.temporaries),
             memory.passing);
    return memory;
  }

private:
  void countBuckets() {
    std::vector<int64_t> staged;
    for (const proto::Bucket &bucket : interface.buckets()) {
      if (!bucket.holders().empty() &&
          std::ranges::count(bucket.holders(), rank) == 0)
        continue;
      MemoryUsage own = countBucket(interface, bucket);
      grow(memory.state, own.state);
      grow(memory.weights, own.weights);
      grow(memory.moments, own.moments);
      if (interface.extras().reference_model() && bucket.trained()) {
        // A frozen bucket keeps no slice of its own in 16 bits.
        proto::Bucket frozen = bucket;
        frozen.clear_narrowed_type();
        int64_t bytes = countBucket(interface, frozen).weights;
        grow(memory.state, bytes);
        grow(memory.weights, bytes);
      }
      staged.push_back(own.temporaries);
    }
    // An update writes one bucket back and reads another while it computes a
    // third.
    std::ranges::sort(staged, std::greater());
    staged.resize(3);
    memory.temporaries = std::accumulate(staged.begin(), staged.end(),
                                         interface.extras().arena(), addSizes);
  }

  int64_t countWidened(const proto::View &view) const {
    return multiplySizes(sized.countElements(view), sizeof(float));
  }

  int64_t countScanScratch(const proto::Function &function,
                           const proto::Instruction &instruction) const {
    bool backward = instruction.scan().backward();
    auto getSize = [&](int operand, int dim) {
      return sizes[function
                       .views(instruction.inputs(operand + (backward ? 2 : 0)))
                       .sizes(dim)];
    };
    ScanSpan span({.heads = multiplySizes(getSize(2, 0), getSize(2, 2)),
                   .tokens = getSize(2, 1),
                   .keys = getSize(1, 3),
                   .values = getSize(2, 3),
                   .decays = getSize(3, 3),
                   .chunk = instruction.scan().chunk()},
                  program.chip().empty());
    bool isDelta = instruction.inputs_size() == (backward ? 8 : 6);
    return multiplySizes(multiplySizes(span.elements, sizeof(float)),
                         isDelta ? kDeltaRuleCopies : kScanCopies);
  }

  /// What libtorch allocates for an instruction, as far as that can be told.
  int64_t countScratch(const proto::Function &function,
                       const proto::Instruction &instruction) const {
    auto sum = [&](const auto &views, bool widened) {
      int64_t bytes = 0;
      for (int index : views) {
        const proto::View &view = function.views(index);
        grow(bytes, widened ? countWidened(view) : sized.countBytes(view));
      }
      return bytes;
    };
    bool multiplies = instruction.has_matmul() || instruction.has_experts() ||
                      instruction.has_attention();
    bool widens =
        multiplies && program.chip().empty() &&
        getElementBytes(function.views(instruction.inputs(0)).type()) == 2;
    int64_t bytes = widens ? addSizes(sum(instruction.inputs(), true),
                                      sum(instruction.outputs(), true))
                           : 0;
    if (instruction.has_dispatch())
      return multiplySizes(2, sum(instruction.outputs(), false));
    if (instruction.has_scan())
      return countScanScratch(function, instruction);
    if (!instruction.has_attention())
      return bytes;
    // A mask becomes an addend, and dropout takes the scores a block at a time.
    const proto::Attention &attention = instruction.attention();
    int query = attention.backward() ? 3 : 0;
    auto getView = [&](int index) -> const proto::View & {
      return function.views(instruction.inputs(query + index));
    };
    if (instruction.inputs_size() == query + 4)
      grow(bytes, countWidened(getView(3)));
    auto getSize = [&](int index, int dim) {
      if (getView(index).sizes_size() != 4)
        fail("attention needs 4 dimensions, not ", getView(index).sizes_size());
      return sizes[getView(index).sizes(dim)];
    };
    bool isPlain = attention.dropout() > 0 || instruction.outputs_size() == 4 ||
                   attention.softcap() > 0;
    // The narrower of the keys and the values are padded.
    if (getSize(0, 3) != getSize(2, 3))
      grow(bytes, multiplySizes(2, sum(instruction.inputs(), true)));
    int64_t keys = getSize(1, 2),
            queries = std::min(getSize(0, 2), kQueriesInBlock);
    // A tile has only about the keys that a query sees.
    if (attention.has_structure() &&
        !instruction.arithmetic().sides().empty()) {
      keys = sizes[instruction.arithmetic().sides(0)];
      queries = std::min(queries, keys);
    }
    if (isPlain)
      grow(bytes,
           multiplySizes(
               multiplySizes(getSize(0, 1), keys),
               multiplySizes(queries, kScoreCopies * int64_t{sizeof(float)})));
    return addSizes(bytes, sum(instruction.outputs(), false));
  }

  /// The most micro-batches for which the rank holds an activation buffer or a
  /// message at once.
  int64_t countInFlight(const Binding &binding) const {
    if (interface.schedules().empty())
      return 1;
    std::map<std::string, bool> touches;
    for (const proto::Function &function : program.functions())
      touches[function.name()] =
          std::ranges::any_of(function.bindings(), [&](const Binding &other) {
            return other.role() == binding.role() &&
                   other.index() == binding.index();
          });
    std::map<int, std::pair<int, int>> spans;
    const auto &steps = interface.schedules(rank).steps();
    for (int position = 0; position < steps.size(); ++position) {
      const proto::Schedule::Step &step = steps[position];
      if (touches[step.function()] &&
          (step.kind() == proto::Schedule::Step::CALL ||
           binding.role() == Binding::MESSAGE))
        spans.try_emplace(step.micro_batch(), position, 0)
            .first->second.second = position;
    }
    std::vector<int64_t> held(steps.size() + 1);
    for (const auto &[batch, span] : spans) {
      ++held[span.first];
      --held[span.second + 1];
    }
    std::partial_sum(held.begin(), held.end(), held.begin());
    return std::ranges::max(held);
  }

  void countBindings(bool accumulates) {
    std::map<std::pair<int, int>, const Binding *> bindings;
    for (const proto::Function &function : program.functions())
      for (const Binding &binding : function.bindings()) {
        // All ranks of a pipeline have the inputs, and get the outputs.
        bool isOwn = !function.has_pipeline_rank() ||
                     function.pipeline_rank() == rank ||
                     binding.role() <= Binding::INPUT_GRAD;
        if (isOwn && !binding.offloaded() &&
            !function.name().starts_with("output"))
          bindings.try_emplace({binding.role(), binding.index()}, &binding);
      }
    for (const auto &[key, binding] : bindings) {
      int64_t bytes = sized.countBytes(*binding);
      Binding::Role role = binding->role();
      bool defers = role == Binding::DEFERRED &&
                    (interface.buckets(binding->index()).accumulated() ||
                     (interface.keeps_deferred() && accumulates));
      if (role <= Binding::INPUT_GRAD)
        grow(memory.passing, bytes);
      else if (role == Binding::ACTIVATIONS)
        grow(memory.saved, multiplySizes(bytes, countInFlight(*binding)));
      else if (role == Binding::MESSAGE)
        grow(memory.passing,
             multiplySizes(bytes, countInFlight(*binding) + kSendsInFlight));
      else if (role == Binding::CARRIED || defers)
        grow(memory.state, bytes);
    }
  }

  static constexpr int64_t kScoreCopies = 6, kScanCopies = 14,
                           kDeltaRuleCopies = 22;

  const SizedProgram &sized;
  const proto::Program &program;
  const proto::Interface &interface;
  std::span<const int64_t> sizes;
  int rank;
  MemoryUsage memory;
};

} // namespace

int64_t countMoments(const proto::Bucket &bucket) {
  if (bucket.has_optimizer_bytes())
    return bucket.optimizer_bytes();
  return multiplySizes(bucket.elements(), 2 * getElementBytes(bucket.type()));
}

MemoryUsage countBucket(const proto::Interface &interface,
                        const proto::Bucket &bucket) {
  int64_t whole =
      multiplySizes(bucket.elements(), getElementBytes(bucket.type()));
  int64_t shards =
      bucket.has_axis() ? interface.mesh(bucket.axis()).ranks() : 1;
  int64_t slice = whole / shards, moments = countMoments(bucket) / shards;
  MemoryUsage memory;
  auto add = [&](Binding::Role role, int64_t bytes, int64_t updated) {
    bool stays = std::ranges::count(bucket.offloaded(), role) == 0;
    grow(memory.state, stays ? bytes : 0);
    grow(memory.temporaries, !stays && bucket.trained() ? updated : 0);
    return stays;
  };
  add(Binding::WEIGHTS, bucket.resident() ? whole : slice, slice);
  if (bucket.has_copy_type())
    add(Binding::WEIGHT_COPY,
        multiplySizes(bucket.elements(), getElementBytes(bucket.copy_type())),
        0);
  else if (bucket.has_narrowed_type())
    grow(memory.state, slice / getElementBytes(bucket.type()) *
                           getElementBytes(bucket.narrowed_type()));
  memory.weights = memory.state;
  int64_t training = addSizes(slice, moments);
  if (bucket.trained() && add(Binding::GRADIENTS, training, training))
    memory.moments = moments;
  return memory;
}

std::vector<MemoryUsage> countMemoryUsage(const proto::Program &program,
                                          std::span<const int64_t> symbols,
                                          bool accumulates) {
  SizedProgram sized(program, symbols);
  std::vector<MemoryUsage> usages(
      std::max(program.interface().schedules_size(), 1));
  for (int rank = 0; MemoryUsage &memory : usages)
    memory = Account(sized, rank++).count(accumulates);
  return usages;
}

double countRecomputedFlops(const proto::Program &program,
                            std::span<const int64_t> symbols) {
  SizedProgram sized(program, symbols);
  double flops = 0;
  for (const proto::Function &function : program.functions())
    for (const proto::Instruction &instruction : function.instructions())
      if (instruction.arithmetic().recomputed())
        flops += sized.countOpCost(function, instruction).flops;
  return flops;
}

double countForwardFlops(const proto::Program &program,
                         std::span<const int64_t> symbols) {
  SizedProgram sized(program, symbols);
  double flops = 0;
  for (const proto::Function &function : program.functions())
    if (function.name().starts_with("forward"))
      for (const proto::Instruction &instruction : function.instructions())
        flops += sized.countOpCost(function, instruction).flops;
  return flops;
}

} // namespace dsx
