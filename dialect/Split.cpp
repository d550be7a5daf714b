// The arithmetic of a split dimension.

#include "dialect/Types.h"

using namespace mlir;

namespace dsx {

SplitAttr SplitAttr::make(MeshAxis axis, int64_t dim, ArrayRef<Segment> given,
                          Size repeats) {
  SmallVector<Segment> segments(given);
  // Where all ranks get as much, a whole piece is the granule.
  for (Segment &segment : segments)
    if (std::optional<Size> each = divideExactly(segment.count, axis.size))
      segment = {axis.size, *each * segment.granule, segment.reversed};
  if (llvm::all_equal(segments)) {
    repeats = repeats * std::ssize(segments);
    segments.truncate(1);
  }
  return get(axis.name.getContext(), axis.name, axis.size, dim, segments,
             repeats);
}

SplitAttr SplitAttr::withDim(int64_t dim) const {
  return make(getMeshAxis(), dim, getSegments(), getRepeats());
}

bool SplitAttr::isPlain() const {
  return getRepeats() == 1 && getSegments().size() == 1;
}

Size SplitAttr::getPeriod() const {
  Size period = 0;
  for (const Segment &segment : getSegments())
    period = period + segment.count * segment.granule;
  return period;
}

SmallVector<Stretch> SplitAttr::getStretches(Size place) const {
  SmallVector<Stretch> stretches;
  Size before = 0;
  for (auto [count, granule, reversed] : getSegments()) {
    Size turn = reversed ? getRanks() - 1 - place : place;
    stretches.push_back(
        {before + Size::pieceStart(count, getRanks(), turn) * granule,
         Size::piece(count, getRanks(), turn) * granule});
    before = before + count * granule;
  }
  return stretches;
}

static Shape resize(SplitAttr split, ArrayRef<Size> shape, Size period) {
  Shape result(shape);
  result[split.getDim()] = split.getRepeats() * period;
  return result;
}

Size SplitAttr::getOwnPeriod(Size place) const {
  Size period = 0;
  for (const Stretch &stretch : getStretches(place))
    period = period + stretch.length;
  return period;
}

Shape SplitAttr::getPiece(ArrayRef<Size> shape, Size place) const {
  return resize(*this, shape, getOwnPeriod(place));
}

Shape SplitAttr::getRoom(ArrayRef<Size> shape) const {
  Size period = 0;
  for (const Segment &segment : getSegments())
    period = period + ceilDiv(segment.count, getRanks()) * segment.granule;
  return resize(*this, shape, period);
}

Shape SplitAttr::getWhole(ArrayRef<Size> shape) const {
  return resize(*this, shape, getPeriod());
}

TensorType applySplits(TensorType whole, ArrayAttr splits) {
  if (!splits)
    return whole;
  for (SplitAttr split : splits.getAsRange<SplitAttr>())
    whole =
        whole.withShape(split.getPiece(whole.getShape(), split.getOwnPlace()))
            .withAxis({split.getAxis(), LayoutKind::Varying});
  return whole;
}

SplitAttr findSplit(ArrayAttr splits, StringRef axis) {
  if (splits)
    for (SplitAttr split : splits.getAsRange<SplitAttr>())
      if (split.getAxis() == axis)
        return split;
  return nullptr;
}

} // namespace dsx
