// The commonest splits are gathered and reduced where they lie. For the
// rest, transports move equal, contiguous blocks, one for each rank. So
// each piece is copied to the start of a block with room for the largest, and
// what follows it there is sent but never read.

#include "codegen/Emitter.h"

using namespace mlir;

namespace dsx {
namespace {

using proto::Collective;

/// With the split dimension as two: its repeats, and `period`.
Strided unfold(Strided view, SplitAttr split, Size period) {
  int64_t dim = split.getDim();
  Size repeats = split.getRepeats();
  view.sizes[dim] = period;
  view.sizes.insert(view.sizes.begin() + dim, repeats);
  view.strides.insert(view.strides.begin() + dim,
                      repeats == 1 ? Size(0) : view.strides[dim] * period);
  return view;
}

/// The stretches of `whole` that the rank at `place` has, each with where it
/// lies in that rank's block.
std::vector<std::pair<Strided, Strided>> pairStretches(const Strided &whole,
                                                       const Strided &blocks,
                                                       SplitAttr split,
                                                       int64_t place) {
  Size room = blocks.sizes[1];
  TensorType type =
      whole.getType().withShape(split.getPiece(whole.sizes, place));
  Strided piece = unfold(blocks.member(room * place, type), split,
                         split.getOwnPeriod(place));
  Strided all = unfold(whole, split, split.getPeriod());
  std::vector<std::pair<Strided, Strided>> pairs;
  Size before = 0;
  for (auto [start, length] : split.getStretches(place)) {
    if (length != 0)
      pairs.emplace_back(all.slice(split.getDim() + 1, start, length),
                         piece.slice(split.getDim() + 1, before, length));
    before = before + length;
  }
  return pairs;
}

/// One copy does, if each stretch lies at the same place in both.
void copyStretches(Emitter &emitter, const Strided &whole,
                   const Strided &blocks, SplitAttr split, bool toBlocks) {
  std::vector<std::pair<Strided, Strided>> pairs;
  for (int64_t place = 0; place < split.getRanks(); ++place)
    llvm::append_range(pairs, pairStretches(whole, blocks, split, place));
  if (whole.isDense() && product(whole.sizes) == product(blocks.sizes) &&
      llvm::all_of(pairs, [&](const auto &pair) {
        return pair.first.isDense() && pair.second.isDense() &&
               pair.first.offset - whole.offset == pair.second.offset;
      }))
    pairs = {{whole, blocks.member(0, whole.getType())}};
  for (const auto &[stretch, piece] : pairs)
    toBlocks ? emitter.copy(stretch, piece) : emitter.copy(piece, stretch);
}

SplitAttr getSplit(Operation *op, StringRef name) {
  return op->getAttrOfType<SplitAttr>(name);
}

void startGatheringRows(Emitter &emitter, AllGatherOp op) {
  SplitAttr split = op.getFromAttr();
  Strided whole = emitter.place(op), own = viewOwnRows(whole, split);
  Strided input = emitter.viewOf(op.getInput());
  if (std::optional<Strided> place = own.reshape(input.sizes))
    emitter.copy(input, *place);
  else
    emitter.copy(emitter.dense(op.getInput()).member(0, own.getType()), own);
  emitter.start(op, Collective::ALL_GATHER, {}, viewAsRows(whole, split))
      .set_by_rows(true);
}

void startScatteringRows(Emitter &emitter, ReduceScatterOp op) {
  Strided whole = viewAsRows(emitter.dense(op.getInput()), op.getToAttr());
  emitter.start(op, Collective::REDUCE_SCATTER, whole, emitter.place(op))
      .set_by_rows(true);
}

void startResharding(Emitter &emitter, Operation *op, SplitAttr from,
                     SplitAttr to) {
  Strided input = emitter.viewOf(op->getOperand(0));
  Shape room = input.sizes;
  for (SplitAttr split : {from, to})
    room = split ? split.getRoom(room) : room;
  auto allocate = [&](int64_t count) {
    return emitter.placement.allocate(
        input.getType().withShape({count, product(room)}));
  };
  SplitAttr either = from ? from : to;
  Strided blocks = allocate(either.getRanks());
  Strided &output = emitter.views[op->getResult(0)];
  if (!to) {
    output = blocks;
    emitter.copy(input, blocks.member(product(room) * from.getOwnPlace(),
                                      input.getType()));
    emitter.start(op, Collective::ALL_GATHER, {}, blocks);
    return;
  }
  copyStretches(emitter, input, blocks, to, /*toBlocks=*/true);
  output = allocate(from ? from.getRanks() : 1);
  emitter.start(op, from ? Collective::ALL_TO_ALL : Collective::REDUCE_SCATTER,
                blocks, output);
}

void finishResharding(Emitter &emitter, WaitOp wait, SplitAttr from) {
  emitter.wait(wait);
  Strided blocks = emitter.viewOf(wait.getToken());
  if (!from) {
    emitter.views[wait] = blocks.member(0, wait.getType());
    return;
  }
  copyStretches(emitter, emitter.place(wait), blocks, from, /*toBlocks=*/false);
}

} // namespace

bool writeActivationCollective(Emitter &emitter, Operation *op) {
  auto wait = dyn_cast<WaitOp>(op);
  Operation *start = wait ? wait.getToken().getDefiningOp() : op;
  if (!start->hasTrait<trait::Collective>())
    return false;
  SplitAttr from = getSplit(start, "from"), to = getSplit(start, "to");
  if (!from != !to && emitter.placement.movesRows(
                          from ? from : to, typeOf(start->getOperand(0)))) {
    if (!wait)
      from ? startGatheringRows(emitter, cast<AllGatherOp>(op))
           : startScatteringRows(emitter, cast<ReduceScatterOp>(op));
    return !wait;
  }
  if (from || to) {
    wait ? finishResharding(emitter, wait, from)
         : startResharding(emitter, op, from, to);
    return true;
  }
  if (!isa<AllToAllOp, SendNextOp>(op))
    return false;
  SmallVector<Strided> inputs{emitter.dense(op->getOperand(0))};
  if (op->getNumOperands() > 1)
    inputs.append(emitter.viewsOf(op->getOperands().slice(1, 2)));
  emitter.start(
      op, isa<AllToAllOp>(op) ? Collective::ALL_TO_ALL : Collective::SEND_NEXT,
      inputs, emitter.place(op->getResult(0)));
  return true;
}

} // namespace dsx
