"""A tensor whose values follow from a formula, for any tile by itself.

Initialisers run on it as on any other. While they keep to draws, fills and pointwise
ops, they only extend the formula, and a rank computes just the tiles that it holds part
of. Any other write gives it memory. Tiles and their seeds follow from the shape, so the
values are the same either way.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dsx.capture.log import find_strides
from dsx.distributed.hashing import digest
from dsx.native.devices import CPU
from dsx.native.memory import find_storage
from dsx.state import boxes
from dsx.state.pointwise import list_targets
from dsx.state.sharded import WrapperTensor

aten = torch.ops.aten

Index = tuple[slice, ...]
Compute = Callable[[Index], Tensor]
"""Gives a tile, in a new tensor."""

_DRAWS = frozenset(
    {"normal_", "uniform_", "bernoulli_", "exponential_", "log_normal_", "cauchy_"}
)
_FILLS = ("fill_", "zero_")
# Of ops for a tile. A loop would otherwise nest without end, and an operand that is
# used twice doubles the work.
_MOST_COST = 64
_COPIES = (aten.clone.default, aten._to_copy.default)


class NeedsMemory(BaseException):
    """The code reaches for more than values. Its handlers do not see this."""


def draw_seed() -> int:
    return int(torch.empty((), dtype=torch.int64, device=CPU).random_())


def _choose_tile(shape: Sequence[int]) -> list[int]:
    """Small beside a rank's slice, and beside its part of any dimension under `tp` or
    `ep`. Rows are cut more finely, since a weight may join several projections."""
    room, extents = min(max(math.prod(shape) // 512, 256), 1 << 14), list[int]()
    for length in reversed(shape):
        parts = 32 if extents else 8
        extents.insert(0, min(length if length < 8 else max(length // parts, 1), room))
        room //= extents[0]
    return extents


def _intersect(one: Index, other: Index) -> tuple[Index, Index] | None:
    """The common part, as an index into each."""
    ends = [
        (max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(one, other, strict=True)
    ]
    if any(start >= stop for start, stop in ends):
        return None

    def within(outer: Index) -> Index:
        pairs = zip(outer, ends, strict=True)
        return tuple(slice(a - own.start, b - own.start) for own, (a, b) in pairs)

    return within(one), within(other)


class Cell:
    """The storage of formulas. It is blank, has a `compute`, or has memory."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, blank: int) -> None:
        self.shape, self.dtype, self.blank = tuple(shape), dtype, blank
        self.compute: Compute | None = None
        self.cost = 0
        self.memory: Tensor | None = None
        # The values under a formula, once something has read them all.
        self._copy: tuple[Compute | None, Tensor] | None = None

    def _list_tiles(self, box: Index) -> Iterator[Index]:
        sides = zip(box, _choose_tile(self.shape), self.shape, strict=True)
        return itertools.product(
            *(
                [
                    slice(first, min(first + extent, length))
                    for first in range(part.start // extent * extent, part.stop, extent)
                ]
                for part, extent, length in sides
            )
        )

    def fill(self, wanted: Sequence[boxes.Box]) -> None:
        assert self.compute is not None
        users: dict[tuple[int, ...], tuple[Index, list[tuple[Index, Tensor]]]] = {}
        for corner, values in wanted:
            box = boxes.index(corner, values.shape)
            for tile in self._list_tiles(box):
                key = tuple(part.start for part in tile)
                users.setdefault(key, (tile, []))[1].append((box, values))
        for tile, parts in users.values():
            computed = self.compute(tile)
            for box, values in parts:
                if common := _intersect(box, tile):
                    values[common[0]] = computed[common[1]]

    def read(self) -> Tensor:
        if self.memory is not None:
            return self.memory
        if self._copy is None or self._copy[0] is not self.compute:
            whole = torch.empty(self.shape, dtype=self.dtype, device=CPU)
            if self.compute is None:
                whole.view(torch.uint8).fill_(self.blank)
            else:
                self.fill(boxes.list_boxes(whole, None))
            self._copy = self.compute, whole
        return self._copy[1]

    def take_memory(self) -> Tensor:
        self.memory, self.compute = self.read(), None
        return self.memory


class Formula(WrapperTensor):
    """A view of a cell."""

    cell: Cell

    def __new__(
        cls, cell: Cell, shape: Sequence[int], stride: Sequence[int], offset: Any
    ) -> Self:
        self = Tensor._make_wrapper_subclass(
            cls, shape, stride, offset, dtype=cell.dtype, device=CPU
        )
        self.cell = cell
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, kwargs = args[0] if args else None, kwargs or {}
        if torch.Tag.inplace_view in op.tags:
            raise NeedsMemory
        if op.is_view and op is not aten.view.dtype and isinstance(first, cls):
            views = op(_make_meta(first), *args[1:], **kwargs)
            return tree_map_only(Tensor, functools.partial(_show, first.cell), views)
        written = list_targets(op, args, kwargs)
        if kwargs.get("generator") is None and "out" not in kwargs:
            if not written and (result := _derive(op, args, kwargs)) is not None:
                return result
            writes_first = len(written) == 1 and written[0] is first
            if writes_first and isinstance(first, cls) and _edit(op, args, kwargs):
                return first
        return _run_on_values(op, args, kwargs, written)

    def find_box(self) -> Index | None:
        """The part of its cell that it is, if that is a box with no memory."""
        shape, offset = self.cell.shape, int(self.storage_offset())
        steps = find_strides(shape)
        corner = [offset // step % n for step, n in zip(steps, shape, strict=True)]
        sizes, dims = [1] * len(shape), iter(range(len(shape)))
        for size, stride in zip(self.shape, self.stride(), strict=True):
            if size != 1:
                dim = next((d for d in dims if steps[d] == stride and shape[d] > 1), -1)
                if dim < 0 or corner[dim] + size > shape[dim]:
                    return None
                sizes[dim] = size
        return boxes.index(corner, sizes) if self.cell.memory is None else None

    @property
    def is_whole(self) -> bool:
        return self.shape == self.cell.shape and self.find_box() is not None

    @property
    def is_tiled(self) -> bool:
        return self.is_whole and self.cell.compute is not None

    def read(self) -> Tensor:
        layout = self.shape, self.stride(), self.storage_offset()
        return self.cell.read().as_strided(*layout)

    def take_memory(self) -> Tensor:
        self.cell.take_memory()
        return self.read()

    def change(
        self, edit: Callable[[Tensor, Index], Any], overwrites: bool, cost: int = 1
    ) -> bool:
        """Has `edit` change its part of each tile in place, if it can."""
        cell, box, is_whole = self.cell, self.find_box(), self.is_whole
        before = None if overwrites and is_whole else cell.compute
        if box is None or (before is None and not (overwrites and is_whole)):
            return False
        if (cost := cost + (0 if before is None else cell.cost)) > _MOST_COST:
            return False

        def compute(tile: Index) -> Tensor:
            if before is None:
                sizes = [part.stop - part.start for part in tile]
                values = torch.empty(sizes, dtype=cell.dtype, device=CPU)
            else:
                values = before(tile)
            if is_whole:
                edit(values, tile)
            elif common := _intersect(tile, box):
                edit(values[common[0]], tile)
            return values

        cell.compute, cell.cost = compute, cost
        return True

    def draw(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
        """For a function that overwrites a tensor, each element by itself."""
        return self.draw_from(draw_seed(), function, *args, **kwargs)

    def draw_from(
        self, seed: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> bool:
        def edit(values: Tensor, tile: Index) -> None:
            # The generator keeps 32 bits, so nearby seeds would make tensors overlap.
            own = digest((seed, [part.start for part in tile])) % 2**63
            generator = torch.Generator(CPU).manual_seed(own)
            function(values, *args, **kwargs | {"generator": generator})

        return self.change(edit, overwrites=True)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        raise NeedsMemory

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise NeedsMemory

    tolist = numpy = data_ptr = untyped_storage = _refuse
    __deepcopy__ = __reduce_ex__ = __dlpack__ = _refuse


class _NoLending(TorchFunctionMode):
    """A tensor that is given a formula as its `.data` would be left without memory."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_setter = getattr(func, "__name__", "") == "__set__"
        if is_setter and isinstance(args[-1], Formula):
            raise NeedsMemory
        return func(*args, **kwargs or {})


def run_on(start: Tensor, code: Callable[[Tensor], Tensor]) -> Tensor:
    """Code that turns out to need memory is run again, on a tensor that has some."""
    if not isinstance(start, Formula):
        return code(start)
    if start.cell.memory is None:
        before, state = dict(vars(start.cell)), torch.get_rng_state()
        try:
            with _NoLending():
                return code(start)
        except NeedsMemory:
            vars(start.cell).update(before, _copy=None)
            torch.set_rng_state(state)
    return code(start.take_memory())


def make_blank(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="meta")


def _make_meta(like: Tensor) -> Tensor:
    count = math.prod(like.cell.shape) if isinstance(like, Formula) else 0
    if not count:
        return like.to("meta") if like.dim() else like
    flat = torch.empty(count, dtype=like.dtype, device="meta")
    return flat.as_strided(like.shape, like.stride(), like.storage_offset())


def _show(cell: Cell, like: Tensor) -> Formula:
    return Formula(cell, like.shape, like.stride(), like.storage_offset())


def _cut(args: Sequence[Any], shape: Sequence[int]) -> Callable[[Index], Any] | None:
    """What gives a tile of each operand, as that is now."""
    parts: list[Callable[[Index], Any]] = []
    for each in args:
        if isinstance(each, Formula):
            if not each.is_tiled or each.shape != shape or each.cell.compute is None:
                return None
            parts.append(each.cell.compute)
        elif not isinstance(each, Tensor):
            parts.append(functools.partial(lambda value, _: value, each))
        elif not each.is_cpu or each.dim() > len(shape):
            return None
        elif each.dim() == 0:
            parts.append(functools.partial(lambda value, _: value, each.clone()))
        else:
            parts.append(each.clone().expand(shape).__getitem__)
    return lambda tile: [part(tile) for part in parts]


def _find_cost(operands: Sequence[Any]) -> int:
    return 1 + sum(each.cell.cost for each in operands if isinstance(each, Formula))


def _has_tensors(values: Any) -> bool:
    return any(isinstance(each, Tensor) for each in tree_leaves(values))


def _derive(op: Any, args: Any, kwargs: Any) -> Formula | None:
    """The result of a pointwise op."""
    is_copy = op in _COPIES and kwargs.get("device") in (None, CPU)
    if not (is_copy or torch.Tag.pointwise in op.tags) or _has_tensors(kwargs):
        return None
    shape = next((x.shape for x in args if isinstance(x, Formula)), None)
    others = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output}
    if shape is None or others.intersection(op.tags) or _find_cost(args) > _MOST_COST:
        return None
    metas = tree_map_only(Tensor, _make_meta, args)
    like = op(*metas, **{k: v for k, v in kwargs.items() if k != "device"})
    if not isinstance(like, Tensor) or like.shape != shape:
        return None
    if (operands := _cut(args, shape)) is None:
        return None
    cell = Cell(shape, like.dtype, 0)
    cell.cost = _find_cost(args)
    cell.compute = lambda tile: op(*operands(tile), **kwargs)
    return _show(cell, torch.empty(shape, device="meta"))


def _edit(op: Any, args: Any, kwargs: Any) -> bool:
    """Whether an op in place has become part of its target's formula."""
    target, rest = args[0], args[1:]
    if _has_tensors(kwargs):
        return False
    if torch.Tag.nondeterministic_seeded in op.tags:
        is_plain = op._opname in _DRAWS and not _has_tensors(rest)
        return is_plain and bool(target.draw(op, *rest, **kwargs))
    overwrites = op._opname in (*_FILLS, "copy_")
    if not (overwrites or torch.Tag.pointwise in op.tags):
        return False
    are_scalars = not any(isinstance(x, Tensor) and x.dim() for x in rest)
    if not (target.is_whole or are_scalars):
        return False
    if (operands := _cut(rest, target.cell.shape)) is None:
        return False
    return bool(
        target.change(
            lambda x, tile: op(x, *operands(tile), **kwargs),
            overwrites,
            _find_cost(rest),
        )
    )


def _run_on_values(op: Any, args: Any, kwargs: Any, written: Sequence[Any]) -> Any:
    """A read leaves the formula, so that later draws do not depend on who has read."""
    for each in written:
        if isinstance(each, Formula):
            each.cell.take_memory()
    cells = {x.cell for x in tree_leaves((args, kwargs)) if isinstance(x, Formula)}
    plain, named = tree_map_only(Formula, Formula.read, (args, kwargs))
    results = op(*plain, **named)
    tensors = (each for each in tree_leaves(results) if type(each) is Tensor)
    storages = {find_storage(each) for each in tensors if not each.is_sparse}
    for cell in cells:
        if find_storage(cell.read()) in storages:
            cell.take_memory()
    return args[0] if plain and results is plain[0] else results
