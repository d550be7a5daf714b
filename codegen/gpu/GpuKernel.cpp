// The loops of a GPU kernel. A thread's vector runs along the last loop.
//
// An item is a point of the loops that are not reduced, and a team of threads
// sweeps over its reduced loops together. Blocks stride over the items, so any
// grid is large enough.
//
// There are no masks. A kernel has one body for 16-byte accesses and one for
// single elements, and takes the first if its pointers and sizes allow.
//
// A reduction with few items would leave most of the GPU idle. It is cut into
// parts, whose sums a second kernel combines.
//
// With partial sums, a team takes one of those and all the rows that it covers.
// Each thread adds up its own columns in shared memory, so none waits for that.

#include "codegen/gpu/GpuTarget.h"
#include "codegen/gpu/Teams.h"
#include "codegen/kernel/LaneValues.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;

namespace dsx {
namespace {

constexpr int64_t accessBytes = 16;
/// The elements of all its tensors that a thread may hold without spilling.
constexpr int64_t mostElements = 128;
constexpr int64_t mostBlocks = 1 << 16;
/// Enough to fill a GPU several times over.
constexpr int64_t ampleBlocks = 1024;
/// The longest row that one warp takes alone.
constexpr int64_t longestForWarp = 1024;
/// The least that is worth a part: this many steps for each thread.
constexpr int64_t stepsInPart = 8;

using Counts = SmallVector<std::pair<size_t, Size>>;

/// The loops that are reduced, or the others, with the steps that each takes.
Counts countSteps(const LoopNest &nest, bool reduced, int64_t width) {
  Counts counts;
  for (auto [index, loop] : llvm::enumerate(nest.loops))
    if (loop.reduced == reduced)
      counts.emplace_back(
          index,
          ceilDiv(loop.size, index + 1 == nest.loops.size() ? width : 1));
  return counts;
}

Size countPoints(const LoopNest &nest, bool reduced, int64_t width) {
  return product(llvm::to_vector(
      llvm::make_second_range(countSteps(nest, reduced, width))));
}

/// What both kernels of a fusion agree on.
struct Mapping {
  Mapping(FusionOp fusion, const LoopNest &nest)
      : nest(nest), rounds(planRounds(fusion, nest, INT64_MAX)) {
    for (Value tensor : llvm::concat<Value>(fusion.getBody()->getArguments(),
                                            fusion.getResults()))
      if (nest.strides.at(tensor).back() == 1)
        adjacent.push_back(tensor);
    chooseTeams();
    // Vectors and parts change the order of a sum.
    if (nest.isPinned)
      return;
    chooseWidth();
    chooseParts();
  }

  /// The blocks that give each item a team.
  Size countTiles(int64_t lanes) const {
    return ceilDiv(nest.partials.empty()
                       ? countPoints(nest, /*reduced=*/false, lanes)
                       : shapeOf(nest.partials.front())[0],
                   blockSize / countMembers(shape));
  }

  /// The room for one row of partial sums, which keeps the next aligned.
  int64_t countColumns() const {
    return static_cast<int64_t>(
        llvm::alignTo(nest.loops.back().size.getConstant().value_or(0), 4));
  }
  int64_t countTeamFloats() const {
    return countColumns() * std::ssize(nest.partials);
  }

  const LoopNest &nest;
  SmallVector<Round, 2> rounds;
  /// The tensors in which a thread's lanes are neighbours.
  SmallVector<Value> adjacent;
  int64_t width = 1;
  /// Zero if sizes and strides allow vectors of `width`.
  Size misfit;
  TeamShape shape = TeamShape::Thread;
  Size parts = 1;

private:
  void chooseWidth() {
    for (Value tensor : adjacent)
      width = std::clamp(accessBytes / typeOf(tensor).getElementBytes(), width,
                         widestVector);
    for (; width > 1; width /= 2) {
      SmallVector<Size> sizes{nest.loops.back().size};
      for (Value tensor : adjacent)
        llvm::append_range(sizes, llvm::drop_end(nest.strides.at(tensor)));
      for (Value tensor : adjacent)
        sizes.push_back(nest.rowStrides.lookup(tensor));
      misfit = 0;
      bool possible = std::ssize(adjacent) * width <= mostElements;
      for (Size size : sizes) {
        Size rest = Size::apply(Size::Kind::Mod, size, width);
        possible &= rest.getConstant().value_or(0) == 0;
        misfit = misfit + rest;
      }
      if (possible)
        return;
    }
  }

  void chooseTeams() {
    if (!nest.reduces())
      return;
    std::optional<int64_t> length =
        countPoints(nest, /*reduced=*/true, 1).getConstant();
    if (!nest.loops.back().reduced)
      shape = TeamShape::Column;
    else
      shape = length && std::max(*length, countTeamFloats()) <= longestForWarp
                  ? TeamShape::Warp
                  : TeamShape::Block;
  }

  /// Only a single sweep can be cut, since a later one needs the whole sum.
  void chooseParts() {
    int64_t tiles = countTiles(width).getConstant().value_or(ampleBlocks);
    if (rounds.size() != 2 || rounds.back().sweeps() ||
        !nest.partials.empty() || tiles == 0 || tiles > ampleBlocks / 4)
      return;
    Size most = ceilDiv(countPoints(nest, /*reduced=*/true, width),
                        countMembers(shape) * stepsInPart);
    parts =
        Size::apply(Size::Kind::Max, 1,
                    Size::apply(Size::Kind::Min, most, ampleBlocks / tiles));
  }
};

enum class Stage : uint8_t { Whole, Parts, Total };

class GpuKernel : KernelFunction {
public:
  GpuKernel(FusionOp fusion, const Mapping &mapping, Stage stage)
      : KernelFunction(fusion, stage != Stage::Whole, /*ranges=*/0),
        mapping(mapping), nest(mapping.nest), stage(stage),
        parts(stage == Stage::Parts ? mapping.parts : 1),
        teams(*this, mapping.shape, mapping.countTeamFloats()) {}

  Kernel build() {
    int64_t width = stage == Stage::Total ? 1 : mapping.width;
    KernelCall &call = kernel.call;
    call.threads = blockSize;
    call.itemSize = blockSize;
    call.work = Size::apply(Size::Kind::Min, mapping.countTiles(width) * parts,
                            mostBlocks);
    if (stage != Stage::Whole)
      call.scratch =
          countPartialSums() * std::ssize(mapping.rounds.front().reductions);
    call.combinesParts = stage == Stage::Total;
    if (width == 1)
      emitBody(1);
    else
      branch(allowsVectors(), [&] { emitBody(width); }, [&] { emitBody(1); });
    return finish();
  }

private:
  Value allowsVectors() {
    Value misfit = valueOf(mapping.misfit);
    for (Value tensor : mapping.adjacent) {
      int64_t bytes = std::min(
          accessBytes, mapping.width * typeOf(tensor).getElementBytes());
      Value address = LLVM::PtrToIntOp::create(builder, builder.getI64Type(),
                                               getPointer(tensor));
      misfit = make<arith::OrIOp>(
          misfit, make<arith::AndIOp>(address, valueOf(bytes - 1)));
    }
    return isZero(misfit);
  }

  Value isZero(Value value) {
    return arith::CmpIOp::create(builder, arith::CmpIPredicate::eq, value,
                                 valueOf(0));
  }

  /// major * size + minor.
  Value linear(Value major, Size size, Value minor) {
    return make<arith::AddIOp>(make<arith::MulIOp>(major, valueOf(size)),
                               minor);
  }

  void locate(LaneValues &values, Value point, bool reduced) {
    values.setIndices(point, countSteps(nest, reduced, values.width));
    if (nest.loops.back().reduced == reduced)
      values.indices.back() =
          make<arith::MulIOp>(values.indices.back(), valueOf(values.width));
  }

  void emitBody(int64_t width) {
    LaneValues values(*this, nest, width, accessBytes);
    Size items = countPoints(nest, /*reduced=*/false, width);
    Size blocks = kernel.call.work;
    if (mapping.shape == TeamShape::Thread) {
      loop(linear(teams.block, blockSize, teams.team), valueOf(items),
           blocks * blockSize, {}, [&](Value item, ValueRange) {
             locate(values, tile(item, width), /*reduced=*/false);
             return values.step(mapping.rounds.front(), {});
           });
      return;
    }
    if (!nest.partials.empty())
      return emitPartials(values, items);
    loop(teams.block, valueOf(mapping.countTiles(width) * parts), blocks, {},
         [&](Value task, ValueRange) {
           Value tile = make<arith::DivUIOp>(task, valueOf(parts));
           part = make<arith::RemUIOp>(task, valueOf(parts));
           // All threads must reach a barrier, so spare columns repeat the last
           // item, in step with its own team. A spare warp has no barrier, and
           // could read what that team has overwritten.
           Value own = linear(tile, blockSize / countMembers(mapping.shape),
                              teams.team);
           item = make<arith::MinUIOp>(own, valueOf(items - 1));
           locate(values, item, /*reduced=*/false);
           if (mapping.shape == TeamShape::Warp)
             branch(isZero(make<arith::SubIOp>(own, item)),
                    [&] { emitRounds(values); });
           else
             emitRounds(values);
           return Values();
         });
  }

  /// If a tensor is read transposed, threads go down its lines in runs of a few
  /// vectors. A block then uses all of each sector that it reads or writes.
  Value tile(Value item, int64_t width) {
    constexpr int64_t vectors = 4;
    if (nest.loops.size() < 2 ||
        llvm::none_of(llvm::make_second_range(nest.strides),
                      [](const Shape &steps) {
                        return steps.end()[-2] == 1 && steps.back() != 0;
                      }))
      return item;
    using Kind = Size::Kind;
    Size count = ceilDiv(nest.loops.back().size, width);
    Size lines = nest.loops.end()[-2].size;
    Size isUneven =
        Size::apply(Kind::Min, Size::apply(Kind::Mod, count, vectors), 1);
    Size run = Size(vectors) - isUneven * (vectors - 1);
    auto split = [&](Size size) {
      Value rest = make<arith::RemUIOp>(item, valueOf(size));
      item = make<arith::DivUIOp>(item, valueOf(size));
      return rest;
    };
    Value inRun = split(run), line = split(lines);
    Value column =
        linear(split(Size::apply(Kind::FloorDiv, count, run)), run, inRun);
    return linear(linear(item, lines, line), count, column);
  }

  /// A barrier concerns one team only here, so teams may take unlike turns.
  void emitPartials(LaneValues &values, Size rows) {
    Size sums = shapeOf(nest.partials.front())[0];
    int64_t members = countMembers(mapping.shape);
    for (auto [index, result] : llvm::enumerate(nest.partials))
      values.partialRows[result] =
          teams.findOwn(mapping.countColumns() * static_cast<int64_t>(index));
    auto forOwnColumns = [&](function_ref<void()> body) {
      loop(teams.member,
           valueOf(countPoints(nest, /*reduced=*/true, values.width)), members,
           {}, [&](Value point, ValueRange) {
             locate(values, point, /*reduced=*/true);
             body();
             return Values();
           });
    };
    part = valueOf(0);
    loop(linear(teams.block, blockSize / members, teams.team), valueOf(sums),
         kernel.call.work * (blockSize / members), {},
         [&](Value sum, ValueRange) {
           forOwnColumns([&] { values.clearPartials(); });
           loop(sum, valueOf(rows), sums, {}, [&](Value row, ValueRange) {
             locate(values, row, /*reduced=*/false);
             emitRounds(values);
             return Values();
           });
           forOwnColumns([&] { values.storePartials(sum); });
           return Values();
         });
  }

  void emitRounds(LaneValues &values) {
    for (const Round &round : mapping.rounds) {
      for (Value value : round.steady)
        values.compute(value);
      if (stage != Stage::Parts && !round.outside.empty())
        branch(isZero(teams.member), [&] { values.storeAll(round.outside); });
      if (!round.sweeps())
        continue;
      Values sums = stage == Stage::Total ? sweepParts(values, round)
                                          : sweep(values, round);
      for (auto [reduction, sum] : llvm::zip(round.reductions, sums))
        sum = teams.combine(reduction, sum);
      if (stage == Stage::Parts)
        return branch(isZero(teams.member),
                      [&] { storePart(values, round, sums); });
      for (auto [reduction, sum] : llvm::zip(round.reductions, sums))
        values.finishSum(reduction, sum);
    }
  }

  Values sweep(LaneValues &values, const Round &round) {
    int64_t members = countMembers(mapping.shape);
    return loop(linear(part, members, teams.member),
                valueOf(countPoints(nest, /*reduced=*/true, values.width)),
                parts * members, values.startSums(round),
                [&](Value point, ValueRange sums) {
                  locate(values, point, /*reduced=*/true);
                  return values.step(round, sums);
                });
  }

  // The scratch memory is [reduction, part, element that is not reduced].

  Size countPartialSums() const {
    return mapping.parts * countPoints(nest, /*reduced=*/false, 1);
  }

  Value findPartialSum(size_t reduction, Type stored, Value number,
                       Value element) {
    Value start = getScratch();
    start = LLVM::GEPOp::create(
        builder, start.getType(), builder.getI64Type(), start,
        ValueRange(
            valueOf(countPartialSums() * static_cast<int64_t>(reduction))));
    return LLVM::GEPOp::create(
        builder, start.getType(), stored, start,
        ValueRange(
            linear(number, countPoints(nest, /*reduced=*/false, 1), element)));
  }

  void storePart(LaneValues &values, const Round &round, ValueRange sums) {
    int64_t elements = mapping.shape == TeamShape::Column ? values.width : 1;
    for (auto [index, reduction] : llvm::enumerate(round.reductions)) {
      Value stored = values.lanes.toMemory(sums[index], reduction.type);
      for (int64_t lane = 0; lane < elements; ++lane) {
        Value sum = values.lanes.extract(stored, lane);
        LLVM::StoreOp::create(
            builder, sum,
            findPartialSum(index, sum.getType(), part,
                           linear(item, elements, valueOf(lane))));
      }
    }
  }

  Values sweepParts(LaneValues &values, const Round &round) {
    LaneOps &lanes = values.lanes;
    return loop(
        teams.member, valueOf(mapping.parts), countMembers(mapping.shape),
        values.startSums(round), [&](Value number, ValueRange sums) {
          Values next;
          for (auto [index, reduction] : llvm::enumerate(round.reductions)) {
            Type stored = lanes.storedType(reduction.type);
            Value term = LLVM::LoadOp::create(
                builder, stored, findPartialSum(index, stored, number, item));
            next.push_back(lanes.combine(
                reduction.getKind(), reduction.type, sums[index],
                lanes.fromMemory(lanes.splat(term), reduction.type)));
          }
          return next;
        });
  }

  const Mapping &mapping;
  const LoopNest &nest;
  Stage stage;
  /// The blocks that share a tile in this kernel.
  Size parts;
  Teams teams;
  /// Where the team is.
  Value item, part;
};

} // namespace

std::vector<Kernel> buildGpuKernels(FusionOp fusion, const LoopNest &nest) {
  Mapping mapping(fusion, nest);
  std::vector<Kernel> kernels;
  bool cut = mapping.parts != 1;
  kernels.push_back(
      GpuKernel(fusion, mapping, cut ? Stage::Parts : Stage::Whole).build());
  if (cut)
    kernels.push_back(GpuKernel(fusion, mapping, Stage::Total).build());
  return kernels;
}

} // namespace dsx
