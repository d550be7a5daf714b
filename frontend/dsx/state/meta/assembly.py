"""A tensor that is put together from others, of which only the needed boxes are read.

transformers describes how a model's tensors follow from those in its files by code that
stacks, joins, cuts and transposes them. That code runs on these.
"""

import itertools
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from dsx.native.devices import CPU
from dsx.state.boxes import Box, narrow
from dsx.state.lazy import Source
from dsx.state.meta.formula import make_blank
from dsx.state.sharded import WrapperTensor

aten = torch.ops.aten


class Assembly(WrapperTensor):
    """An op without a rule raises, and the tensor is then converted whole. None writes,
    so views may be copies."""

    source: Source

    def __new__(cls, source: Source, like: Tensor) -> Self:
        self = Tensor._make_wrapper_subclass(
            cls, like.shape, dtype=like.dtype, device=CPU
        )
        self.source = source
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        tensors = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
        if op not in _RULES or not all(isinstance(x, cls) for x in tensors):
            raise NotImplementedError(op)
        metas = tree_map_only(cls, make_blank, args)
        results = op(*metas, **(kwargs or {}))
        likes = tree_leaves(results)
        sources = _RULES[op](likes, *args, **(kwargs or {}))
        made = [cls(*pair) for pair in zip(sources, likes, strict=True)]
        return made[0] if isinstance(results, Tensor) else made


def _shift(source: Source, dim: int, by: int) -> Source:
    def move(box: Box) -> Box:
        return narrow(box, dim, 0, box.values.shape[dim], box.corner[dim] + by)

    return lambda wanted: source(list(map(move, wanted)))


def _join(parts: Sequence[tuple[Source, int]], dim: int) -> Source:
    """Of sources with their lengths along `dim`."""

    def fill(wanted: Sequence[Box]) -> None:
        start = 0
        for source, length in parts:
            own = []
            for box in wanted:
                at = box.corner[dim]
                first = max(at, start)
                count = min(at + box.values.shape[dim], start + length) - first
                if count > 0:
                    own.append(narrow(box, dim, first - at, count, first - start))
            if own:
                source(own)
            start += length

    return fill


def _cat(likes: Any, parts: Sequence[Assembly], dim: int = 0) -> list[Source]:
    dim %= likes[0].dim()
    return [_join([(x.source, x.shape[dim]) for x in parts if x.numel()], dim)]


def _stack(likes: Any, parts: Sequence[Assembly], dim: int = 0) -> list[Source]:
    dim %= likes[0].dim()

    def add_dim(source: Source) -> Source:
        return lambda wanted: source(
            [Box(at[:dim] + at[dim + 1 :], x.squeeze(dim)) for at, x in wanted]
        )

    return [_join([(add_dim(part.source), 1) for part in parts], dim)]


def _transpose(likes: Any, whole: Assembly, one: int, other: int) -> list[Source]:
    order = list(range(whole.dim()))
    order[one], order[other] = order[other], order[one]

    def turn(box: Box) -> Box:
        return Box(tuple(box.corner[dim] for dim in order), box.values.permute(order))

    return [lambda wanted: whole.source(list(map(turn, wanted)))]


def _split(likes: Any, whole: Assembly, sizes: Any, dim: int = 0) -> list[Source]:
    dim %= whole.dim()
    starts = itertools.accumulate((x.shape[dim] for x in likes[:-1]), initial=0)
    return [_shift(whole.source, dim, start) for start in starts]


def _keep(likes: Any, whole: Assembly, **kwargs: Any) -> list[Source]:
    return [whole.source]


_RULES: dict[Any, Any] = {
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten.transpose.int: _transpose,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    **dict.fromkeys((aten.clone.default, aten.detach.default), _keep),
}
