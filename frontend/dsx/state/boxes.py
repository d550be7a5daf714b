"""Cuts what a rank holds of a tensor into boxes of the whole one.

A box says nothing of buckets or meshes, so any layout can read another's.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from dsx.capture.log import find_strides
from dsx.state.places import Place


class Box(NamedTuple):
    corner: tuple[int, ...]
    # A view of what the rank holds.
    values: torch.Tensor


def _cut_stretch(
    shape: Sequence[int], start: int, values: torch.Tensor
) -> Iterator[Box]:
    """`values` are those from `start` on of the flattened `shape`."""
    strides = find_strides(shape)
    while (left := values.numel()) > 0:
        corner = tuple(start // s % n for s, n in zip(strides, shape, strict=True))
        sizes = []
        for dim, stride in enumerate(strides):
            if start % stride == 0 and stride <= left:
                sizes += [min(left // stride, shape[dim] - corner[dim])]
                sizes += shape[dim + 1 :]
                break
            sizes.append(1)
        count = math.prod(sizes)
        yield Box(corner, values[:count].view(sizes))
        start, values = start + count, values[count:]


def narrow(box: Box, dim: int, first: int, count: int, corner: int) -> Box:
    """`count` of its rows along `dim` from `first` on, to lie at `corner` there."""
    moved = (*box.corner[:dim], corner, *box.corner[dim + 1 :])
    return Box(moved, box.values.narrow(dim, first, count))


def _scatter(box: Box, dim: int, indices: torch.Tensor) -> Iterator[Box]:
    """Moves a box from a piece to the whole, where its rows are at `indices`."""
    own = indices[box.corner[dim] :][: box.values.shape[dim]]
    breaks = ((own.diff() != 1).nonzero().flatten() + 1).tolist()
    for first, stop in zip([0, *breaks], [*breaks, len(own)], strict=True):
        yield narrow(box, dim, first, stop - first, int(own[first]))


def list_boxes(held: torch.Tensor, place: Place | None) -> list[Box]:
    """Without a place, the rank holds all of the tensor. No box is empty."""
    if place is None:
        return [Box((0,) * held.dim(), held)] if held.numel() else []
    part = place.part
    boxes = list(_cut_stretch(part.shape if part else place.shape, place.start, held))
    for split, indices in zip(part.splits, part.indices, strict=True) if part else ():
        boxes = [each for box in boxes for each in _scatter(box, split.dim, indices)]
    return boxes


def limit(box: Box, most_bytes: int) -> Iterator[Box]:
    """`box` in parts of at most `most_bytes`, or of one element."""
    shape, size = box.values.shape, box.values.nbytes
    dim = next((dim for dim, length in enumerate(shape) if length > 1), None)
    if dim is None or size <= most_bytes:
        yield box
        return
    rows = max(1, most_bytes // (size // shape[dim]))
    for first in range(0, shape[dim], rows):
        count = min(rows, shape[dim] - first)
        part = narrow(box, dim, first, count, box.corner[dim] + first)
        yield from limit(part, most_bytes)


def index(corner: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    """What picks a box out of a larger one."""
    return tuple(slice(c, c + n) for c, n in zip(corner, sizes, strict=True))


def list_overlaps(
    boxes: Sequence[Box], corner: Sequence[int], sizes: Sequence[int]
) -> list[Box]:
    """What they have of the box at `corner`, with corners counted from there."""
    found = []
    for box in boxes:
        for dim, (first, count) in enumerate(zip(corner, sizes, strict=True)):
            own, length = box.corner[dim], box.values.shape[dim]
            start, stop = max(own, first), min(own + length, first + count)
            if start >= stop:
                break
            box = narrow(box, dim, start - own, stop - start, start - first)
        else:
            found.append(box)
    return found


def copy_from(whole: torch.Tensor, boxes: Sequence[Box]) -> None:
    for corner, values in boxes:
        values.copy_(whole[index(corner, values.shape)])
