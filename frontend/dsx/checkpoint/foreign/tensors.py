"""Whole tensors from the parts that ranks have saved. Any boxes of one can be read
without the rest."""

import functools
from collections.abc import Callable, Iterator, Sequence
from operator import add, sub
from typing import NamedTuple

import torch

from dsx.capture.log import find_strides
from dsx.checkpoint.foreign.archives import View, allocate
from dsx.checkpoint.values import StoredTensor
from dsx.state import boxes
from dsx.state.boxes import Box
from dsx.state.lazy import Contents

BLOCK_BYTES = 1 << 24


class Chunk(NamedTuple):
    """A box of a tensor, as `torch.distributed.checkpoint` saves it."""

    corner: Sequence[int]
    shape: Sequence[int]
    open: Callable[[], View]


def from_chunks(
    key: str, shape: torch.Size, dtype: torch.dtype, chunks: Sequence[Chunk]
) -> StoredTensor:
    def fill(wanted: Sequence[Box]) -> None:
        for chunk in chunks:
            saved, ends = None, list(map(add, chunk.corner, chunk.shape))
            for corner, target in wanted:
                first = list(map(max, corner, chunk.corner))
                stop = map(min, map(add, corner, target.shape), ends)
                sizes = list(map(sub, stop, first))
                if all(size > 0 for size in sizes):
                    saved = saved or chunk.open()
                    part = saved.narrow(list(map(sub, first, chunk.corner)), sizes)
                    place = boxes.index(list(map(sub, first, corner)), sizes)
                    target[place].copy_(part.map())

    return StoredTensor(key, Contents(fill), shape, dtype)


def from_view(view: View) -> StoredTensor:
    """Tensors that were tied get the same key."""
    place = id(view.archive), view.storage, view.offset, view.shape, view.stride
    whole = Chunk([0] * len(view.shape), view.shape, lambda: view)
    return from_chunks(str(place), view.shape, view.dtype, [whole])


def from_number(number: float) -> StoredTensor:
    source = functools.partial(boxes.copy_from, torch.tensor(number, device="cpu"))
    return StoredTensor(str(number), Contents(source), torch.Size(), torch.float32)


def cut(parts: Sequence[View], start: int, stop: int) -> Iterator[View]:
    """A range of flat tensors that lie end to end."""
    for part in parts:
        if start < part.count and stop > 0:
            yield part.cut(max(start, 0), stop)
        start, stop = start - part.count, stop - part.count


def from_flat(
    key: str,
    shape: torch.Size,
    dtype: torch.dtype,
    list_parts: Callable[[], Sequence[View]],
) -> StoredTensor:
    """The parts, end to end, start with the flattened tensor."""
    strides = find_strides(shape)

    def locate(corner: Sequence[int]) -> int:
        return sum(at * stride for at, stride in zip(corner, strides, strict=True))

    def fill(wanted: Sequence[Box]) -> None:
        parts = list_parts()
        for box in wanted:
            for corner, target in boxes.limit(box, BLOCK_BYTES):
                start = locate(corner)
                stop = start + locate([size - 1 for size in target.shape]) + 1
                flat = allocate(stop - start, dtype)
                torch.cat([part.map() for part in cut(parts, start, stop)], out=flat)
                target.copy_(flat.as_strided(target.shape, strides))

    return StoredTensor(key, Contents(fill), shape, dtype)


def are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    """In the dtype of `second`."""
    if first.shape != second.shape:
        return False
    outline = torch.empty(second.shape, dtype=second.dtype, device="meta")
    for whole in boxes.list_boxes(outline, None):
        for corner, part in boxes.limit(whole, BLOCK_BYTES):
            blocks = [torch.empty_like(part, device="cpu") for _ in range(2)]
            for stored, block in zip((first, second), blocks, strict=True):
                stored.contents.source([Box(corner, block)])
            if not torch.allclose(blocks[0], blocks[1], 0, 0, equal_nan=True):
                return False
    return True
