"""How a tensor's values follow from a file or from draws, for any box by itself."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dsx.distributed.hashing import digest
from dsx.native.devices import CPU
from dsx.state.boxes import Box
from dsx.state.lazy import Source
from dsx.state.meta.formula import Cell, Formula, draw_seed


@dataclasses.dataclass(eq=False)
class Seed:
    """Of one draw. `dsx.compile` gives it rank 0's value."""

    value: int


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """A source whose values are those of its `dtype`, whatever the boxes have.

    Attributes:
        label: alike on two ranks if, given the same seeds, the values are.
        may_draw: whether a draw may give other values than it would in eager PyTorch.
        depth: how many other recipes it calls in turn.
    """

    fill: Source
    dtype: torch.dtype
    label: int
    seeds: tuple[Seed, ...] = ()
    may_draw: bool = False
    depth: int = 0

    def __call__(self, wanted: Sequence[Box]) -> None:
        own = [
            Box(
                at,
                x if x.dtype == self.dtype else x.new_empty(x.shape, dtype=self.dtype),
            )
            for at, x in wanted
        ]
        self.fill(own)
        for (_, values), (_, target) in zip(own, wanted, strict=True):
            if values is not target:
                target.copy_(values)

    def cast(self, dtype: torch.dtype) -> "Recipe":
        if dtype == self.dtype:
            return self
        return self._wrap(self, dtype, "cast")

    def then(self, op: Any, *args: Any, **kwargs: Any) -> "Recipe":
        """`op` is pointwise and in place, and its arguments are numbers."""

        def fill(wanted: Sequence[Box]) -> None:
            self(wanted)
            for _, values in wanted:
                op(values, *args, **kwargs)

        return self._wrap(fill, self.dtype, (str(op), args, kwargs))

    def _wrap(self, fill: Source, dtype: torch.dtype, change: object) -> "Recipe":
        label = digest((self.label, dtype, change))
        return Recipe(fill, dtype, label, self.seeds, self.may_draw, self.depth + 1)


def make_constant(value: Any, dtype: torch.dtype, may_draw: bool) -> Recipe:
    def fill(wanted: Sequence[Box]) -> None:
        for _, values in wanted:
            values.fill_(value)

    return Recipe(fill, dtype, digest((value, dtype)), may_draw=may_draw)


def make_draw(
    like: torch.Tensor, function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Recipe:
    """`function` overwrites a tensor, each element by itself."""
    shape, dtype, seed = like.shape, like.dtype, Seed(draw_seed())
    # It raises now if the arguments are wrong.
    trial = torch.empty(1, dtype=dtype, device=CPU)
    function(trial, *args, **kwargs | {"generator": torch.Generator(CPU)})

    def fill(wanted: Sequence[Box]) -> None:
        cell = Cell(shape, dtype, 0)
        whole = Formula(cell, shape, torch.empty(shape, device="meta").stride(), 0)
        whole.draw_from(seed.value, function, *args, **kwargs)
        cell.fill(wanted)

    label = digest((function.__name__, dtype, args, kwargs))
    return Recipe(fill, dtype, label, (seed,), may_draw=True)
