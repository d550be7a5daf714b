// The costliest matrices go first, each to the rank with the least work. That
// fixes only how many of a kind a rank gets; which ones follows from who has
// them already.

#include "passes/zero/Owners.h"

#include "runtime/program/MemoryUsage.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringExtras.h"

#include <map>
#include <queue>

using namespace mlir;

namespace dsx {
namespace {

int64_t countMeshRanks(MeshAttr mesh) {
  StringAttr world = mesh.getWorldAxis();
  return world ? mesh.getAxisSize(world) : 1;
}

/// The place of `rank` along an axis, which may be several together.
int64_t findPlace(MeshAttr mesh, StringRef axis, int64_t rank) {
  int64_t place = 0;
  for (StringRef part : llvm::split(axis, '.')) {
    int64_t rest = rank;
    for (const MeshAxis &each : llvm::reverse(mesh.getAxes())) {
      if (each.name == part)
        place = place * each.size + rest % each.size;
      rest /= each.size;
    }
  }
  return place;
}

int64_t toNumber(Size size) { return size.getConstant().value_or(0); }

/// The numbers of the matrices that the ranks at `place` have of a stack.
SmallVector<int64_t> listMatrices(SplitAttr split, int64_t place) {
  SmallVector<int64_t> numbers;
  for (int64_t turn = 0; turn < toNumber(split.getRepeats()); ++turn)
    for (auto [start, length] : split.getStretches(place))
      for (int64_t index = 0; index < toNumber(length); ++index)
        numbers.push_back(toNumber(split.getPeriod() * turn + start) + index);
  return numbers;
}

void addPortions(MuonOp op, MeshAttr mesh, int64_t rank,
                 MutableArrayRef<Matrix> stack) {
  if (auto holders = op.getHolders();
      holders &&
      !llvm::is_contained(*holders, findPlace(mesh, pipelineAxis, rank)))
    return;
  ArrayRef<int64_t> sides = op.getShape().take_back(2);
  Shape shape(sides.begin(), sides.end());
  int64_t block = 0;
  for (SplitAttr split : listBlockSplits(op)) {
    int64_t place = findPlace(mesh, split.getAxis(), rank);
    shape = split.getPiece(shape, place);
    block = block * split.getRanks() + place;
  }
  auto numbers = llvm::to_vector(llvm::seq<int64_t>(std::ssize(stack)));
  if (op.getSplitsAttr() && op.getShape().size() == 3)
    for (SplitAttr split : op.getSplitsAttr().getAsRange<SplitAttr>())
      if (split.getDim() == 0)
        numbers = listMatrices(split, findPlace(mesh, split.getAxis(), rank));

  int64_t each = toNumber(product(shape)), first = 0;
  int64_t last = each * std::ssize(numbers);
  if (StringAttr axis = op.getAxisAttr()) {
    int64_t slice = op.getSliceAttr().getInt();
    int64_t start =
        findPlace(mesh, axis, rank) * slice - op.getOffsetAttr().getInt();
    first = std::clamp<int64_t>(start, 0, last);
    last = std::clamp<int64_t>(start + slice, 0, last);
  }
  for (int64_t at = first; at < last;) {
    int64_t length = std::min(each - at % each, last - at);
    stack[numbers[at / each]].portions.push_back(
        {rank, block, at % each, length, at - first});
    at += length;
  }
}

int64_t countElements(MuonOp op) {
  return op.getShape().end()[-2] * op.getShape().back();
}

double countFlops(MuonOp op) {
  return countIterationFlops(op.getShape().end()[-2], op.getShape().back(),
                             op.getStepsAttr().getInt());
}

/// Keeps the order of equals. std::stable_sort draws a warning from libstdc++.
template <typename Item, typename Key>
void sortBy(std::vector<Item> &items, Key key) {
  std::multimap<std::invoke_result_t<Key, Item>, Item> sorted;
  for (Item &item : items) {
    auto own = key(item);
    sorted.emplace(own, std::move(item));
  }
  items.clear();
  for (Item &item : llvm::make_second_range(sorted))
    items.push_back(std::move(item));
}

/// Shares out matrices of one kind, so that each rank gets its quota.
void fillQuotas(ArrayRef<Matrix *> matrices,
                std::map<int64_t, int64_t> quotas) {
  auto give = [&](Matrix *matrix, int64_t rank) {
    matrix->owner = rank;
    if (--quotas[rank] == 0)
      quotas.erase(rank);
  };
  SmallVector<Matrix *> homeless;
  for (Matrix *matrix : matrices) {
    const Portion *best = nullptr;
    for (const Portion &portion : matrix->portions)
      if (quotas.contains(portion.rank) &&
          (!best || portion.length > best->length))
        best = &portion;
    best ? give(matrix, best->rank) : homeless.push_back(matrix);
  }
  for (Matrix *matrix : homeless) {
    auto near = quotas.lower_bound(
        matrix->portions.empty() ? 0 : matrix->portions.front().rank);
    give(matrix, (near == quotas.end() ? std::prev(near) : near)->first);
  }
}

/// Each round is about the same share of every rank's FLOPs.
void cutRounds(MutableArrayRef<Matrix> matrices, int64_t ranks) {
  std::vector<int64_t> counts(ranks), elements(ranks);
  std::vector<double> flops(ranks), done(ranks);
  for (const Matrix &matrix : matrices) {
    ++counts[matrix.owner];
    elements[matrix.owner] += countElements(matrix.op);
    flops[matrix.owner] += countFlops(matrix.op) + 1;
  }
  int64_t rounds = std::min(*llvm::max_element(counts),
                            countIterationRounds(*llvm::max_element(elements)));
  for (Matrix &matrix : matrices) {
    double own = countFlops(matrix.op) + 1;
    double middle = (done[matrix.owner] + own / 2) / flops[matrix.owner];
    matrix.round = static_cast<int64_t>(middle * static_cast<double>(rounds));
    done[matrix.owner] += own;
  }
}

} // namespace

const Portion *Matrix::findPortion(int64_t rank) const {
  auto found = std::ranges::lower_bound(portions, rank, {}, &Portion::rank);
  return found != portions.end() && found->rank == rank ? &*found : nullptr;
}

int64_t Matrix::findSource(const Portion &portion) const {
  auto distance = [&](int64_t rank) {
    return std::pair(std::abs(rank - owner), rank);
  };
  int64_t source = portion.rank;
  for (const Portion &other : portions)
    if (other.block == portion.block && other.start == portion.start &&
        distance(other.rank) < distance(source))
      source = other.rank;
  return source;
}

SmallVector<SplitAttr> listBlockSplits(MuonOp op) {
  SmallVector<SplitAttr> splits;
  int64_t stacked = std::ssize(op.getShape()) - 2;
  if (ArrayAttr all = op.getSplitsAttr())
    for (SplitAttr split : all.getAsRange<SplitAttr>())
      if (split.getDim() >= stacked)
        splits.push_back(split.withDim(split.getDim() - stacked));
  return splits;
}

std::vector<Matrix> assignOwners(ArrayRef<MuonOp> ops, MeshAttr mesh) {
  int64_t ranks = countMeshRanks(mesh);
  std::vector<MuonOp> costliest = ops;
  sortBy(costliest, [](MuonOp op) { return -countFlops(op); });
  std::vector<Matrix> matrices;
  DenseMap<std::tuple<int64_t, int64_t, Attribute, Attribute, Value>, int64_t>
      kinds;
  for (MuonOp op : costliest) {
    ArrayRef<int64_t> shape = op.getShape();
    int64_t kind =
        kinds
            .try_emplace({shape.end()[-2], shape.back(), op.getStepsAttr(),
                          op.getCoefficientsAttr(), op.getSettings()},
                         kinds.size())
            .first->second;
    size_t count = shape.size() == 3 ? shape[0] : 1;
    matrices.resize(matrices.size() + count, {op, {}, kind});
    for (int64_t rank = 0; rank < ranks; ++rank)
      addPortions(op, mesh, rank, MutableArrayRef(matrices).take_back(count));
  }
  sortBy(matrices, [](const Matrix &each) { return each.kind; });

  using Load = std::pair<double, int64_t>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
  for (int64_t rank = 0; rank < ranks; ++rank)
    loads.emplace(0, rank);
  std::vector<SmallVector<Matrix *>> byKind(kinds.size());
  for (Matrix &matrix : matrices)
    byKind[matrix.kind].push_back(&matrix);
  for (ArrayRef<Matrix *> alike : byKind) {
    std::map<int64_t, int64_t> quotas;
    for (const Matrix *matrix : alike) {
      auto [flops, rank] = loads.top();
      loads.pop();
      loads.emplace(flops + countFlops(matrix->op) + 1, rank);
      ++quotas[rank];
    }
    fillQuotas(alike, std::move(quotas));
  }
  cutRounds(matrices, ranks);
  sortBy(matrices, [](const Matrix &each) { return each.round; });
  return matrices;
}

} // namespace dsx
