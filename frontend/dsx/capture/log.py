"""The log of one call of a model: each call of PyTorch that its Python made.

Tensors are numbered in the order that they appear. The log says what was asked for,
so it can be compared with a later call, traced on fake tensors, or run on real ones.
"""

from __future__ import annotations

import dataclasses
import enum
import os
import types
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsx.capture.locations import Location
from dsx.capture.modes import Modes
from dsx.capture.structure import list_leaves, map_leaves
from dsx.capture.tracked import Expression, Owner, evaluate, find_expression, untrack
from dsx.native import runtime

SIZE_QUERIES = {"shape", "size", "numel", "nelement", "stride", "nbytes", "__len__"}
# The argument of which a function reads the shape and the type, but not the elements.
_SHAPE_ONLY = {
    **dict.fromkeys(("type_as", "to", "view_as", "reshape_as", "expand_as"), 1),
    **{f"{name}_like": 0 for name in ("zeros", "ones", "full", "empty")},
    **{f"new_{name}": 0 for name in ("zeros", "ones", "full", "empty", "tensor")},
}

_FIELDS = {
    "dtype": 2,
    "device": 3,
    "requires_grad": 4,
    "shape": 0,
    "layout in memory": 1,
}


@dataclass(frozen=True, slots=True)
class Use:
    """Stands for a tensor in a step's arguments or result."""

    number: int


@dataclass(frozen=True, slots=True)
class Symbolic:
    """Stands for a number that was computed from sizes."""

    expression: Expression


class Meta(NamedTuple):
    """All of a tensor but its elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_leaf: bool = False

    @staticmethod
    def of(tensor: Tensor) -> Meta:
        device = torch.device("cpu") if tensor.is_meta else tensor.device
        is_strided = tensor.layout == torch.strided and not tensor.is_nested
        shape, strides = (tensor.shape, tensor.stride()) if is_strided else ((), ())
        return Meta(tuple(shape), strides, tensor.dtype, device, tensor.requires_grad)

    def make_factory(self) -> runtime.StandInFactory:
        return runtime.StandInFactory(*self[:4])

    def with_shape(self, shape: tuple[int, ...]) -> Meta:
        """Contiguous."""
        return self._replace(shape=shape, strides=find_strides(shape))


def find_strides(shape: Any, order: Any = None) -> tuple[Any, ...]:
    """Those of a dense tensor whose dimensions lie in `order`, from the outermost."""
    strides, step = [1] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def find_order(strides: Any) -> tuple[int, ...]:
    """The dimensions from the outermost in memory. An expanded tensor is made dense."""
    dims = range(len(strides))
    return tuple(dims if 0 in strides else sorted(dims, key=lambda d: -strides[d]))


class Source(enum.Enum):
    COMPUTED = enum.auto()
    ARGUMENT = enum.auto()
    PARAMETER = enum.auto()
    HELD = enum.auto()  # A buffer, or any other tensor that was there before the call.


@dataclass(slots=True)
class Value:
    meta: Meta
    source: Source
    # The tensor whose memory it shares.
    root: int
    name: str | None = None
    # The position of the step that made it.
    maker: int = -1
    # If its size is measured, `meta` is made up, and this has longer selections.
    longer: Meta | None = None
    # Before anything changed it in place.
    first_meta: Meta = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.first_meta = self.meta


class Kind(enum.Enum):
    OP = enum.auto()
    SIZE = enum.auto()  # A query whose answer is a function of the arguments' sizes.
    CONSTANT = enum.auto()  # Any other query.
    EAGER = enum.auto()  # The call of an eager module. Its function is the `Site`.


class Block(NamedTuple):
    """One call of a block, whose first step is at `start`."""

    kind: type
    start: int
    location: Location


@dataclass(slots=True, eq=False)
class Step:
    function: Any
    args: Any
    kwargs: dict[str, Any]
    modes: Modes
    location: Location
    kind: Kind = Kind.OP
    block: Block | None = None
    result: Any = None
    # Numbers of tensors: those among its arguments, the new ones, and those it changes.
    reads: tuple[int, ...] = ()
    made: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    # Whether chance, or another rank, has a part in its results.
    is_random: bool = False
    # Whether it came from C++, and not through one of PyTorch's Python functions.
    is_dispatched: bool = False
    # Whether the answer to its query is given in plain ints.
    is_plain: bool = False
    # How many tensors have appeared once it is done.
    count: int = 0
    # What a later call must equal: the follower's key, and what that leaves out.
    key: bytes = b""
    extra: Any = None
    # The places of the Python numbers that only enter arithmetic, and the key without
    # them. If `is_variable`, they are inputs of the graph.
    slots: tuple[int | str, ...] = ()
    skeleton: bytes = b""
    is_variable: bool = False
    # For the tensors that it makes.
    factories: tuple[runtime.StandInFactory, ...] = ()

    @property
    def name(self) -> str:
        return name_function(self.function)

    @property
    def identity(self) -> Any:
        """Just the key, if that is all there is to compare."""
        if self.is_variable:
            return self.skeleton, self.extra
        return self.key if self.extra is None else (self.key, self.extra)

    def get(self, slot: int | str) -> Any:
        return self.args[slot] if isinstance(slot, int) else self.kwargs[slot]

    def list_data(self) -> Collection[int]:
        """The tensors whose elements it reads."""
        skipped = _SHAPE_ONLY.get(self.name)
        if self.kind is Kind.EAGER or (self.kind is Kind.OP and skipped is None):
            return self.reads
        if self.kind is not Kind.OP:
            return ()
        rest = [x for position, x in enumerate(self.args) if position != skipped]
        return list_uses((rest, self.kwargs))

    def list_results(self) -> Collection[int]:
        """Also an argument that it gave back, which at other sizes it may copy."""
        return list_uses(self.result) if self.kind in (Kind.OP, Kind.EAGER) else ()

    def fill(
        self, tensor: Callable[[int], Any], size: Callable[[Expression], Any]
    ) -> tuple[Any, dict[str, Any]]:
        """Its arguments and keywords, given the tensors and the answers to queries."""

        def resolve(leaf: Any) -> Any:
            if type(leaf) is Use:
                return tensor(leaf.number)
            return evaluate(leaf.expression, size) if type(leaf) is Symbolic else leaf

        return map_leaves(resolve, (self.args, self.kwargs))

    def pair(self, result: Any) -> Iterator[tuple[int, Any]]:
        """The number of each tensor in a result of its function."""
        for own, leaf in zip(
            list_leaves(self.result), list_leaves(result), strict=True
        ):
            if type(own) is Use:
                yield own.number, leaf

    def copy(self, **changes: Any) -> Step:
        return dataclasses.replace(self, **changes)


def freeze(size: Any) -> int:
    """As a step, this makes the sizes in an expression static."""
    (float if isinstance(size, float | torch.SymFloat) else int)(size)
    return 0


def name_function(function: Any) -> str:
    """That of a property for its getter, and with a `=` for its setter."""
    name = getattr(function, "__name__", "")
    if isinstance(function, types.MethodWrapperType):
        return getattr(function.__self__, "__name__", "") + "=" * (name == "__set__")
    home = getattr(function, "__self__", None)
    if isinstance(home, type) and issubclass(home, torch.autograd.Function):
        return f"{home.__name__}.apply"
    return getattr(function, "_opname", name)


def list_uses(template: Any) -> tuple[int, ...]:
    uses = (leaf.number for leaf in list_leaves(template) if type(leaf) is Use)
    return tuple(dict.fromkeys(uses))


def make_template(value: Any, number: Callable[[Tensor], int], owner: Owner) -> Any:
    """With `Use` and `Symbolic` in the places of tensors and of the owner's sizes."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return Use(number(leaf))
        expression = find_expression(leaf, owner)
        return untrack(leaf) if expression is None else Symbolic(expression)

    return map_leaves(convert, value)


class Log:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.values: list[Value] = []
        # The answers to the queries of sizes, by position.
        self.sizes: dict[int, tuple[Any, ...]] = {}

    def read_size(self, leaf: Expression) -> Any:
        return self.sizes[leaf[1]][leaf[2] if leaf[0] == "size" else 0]

    def find_written(self) -> set[int]:
        """The roots of what has been changed in place."""
        return {self.values[n].root for step in self.steps for n in step.writes}

    def find_slice(
        self, numbers: Collection[int], end: int
    ) -> tuple[list[int], set[int]]:
        """The positions of the steps before `end` that give those tensors their
        elements, and the tensors whose elements go into that."""
        needed, positions = set(numbers), []
        roots = {self.values[n].root for n in needed}
        for position in reversed(range(end)):
            step = self.steps[position]
            changes = any(self.values[n].root in roots for n in step.writes)
            if changes or not needed.isdisjoint(step.list_results()):
                positions.append(position)
                needed.update(data := step.list_data())
                roots.update(self.values[n].root for n in data)
        return positions[::-1], needed

    def find_sources(self, numbers: Collection[int], end: int) -> set[int] | None:
        """The tensors from before the call that those were computed from. None if a
        parameter, chance or an eager module had a part."""
        positions, needed = self.find_slice(numbers, end)
        steps = (self.steps[position] for position in positions)
        if any(step.is_random or step.kind is Kind.EAGER for step in steps):
            return None
        sources = {n for n in needed if self.values[n].source is not Source.COMPUTED}
        is_weight = (self.values[n].source is Source.PARAMETER for n in sources)
        return None if any(is_weight) else sources


def _show(leaf: Any, value: Callable[[int], Value]) -> str:
    if type(leaf) is Use:
        name = value(leaf.number).name
        return f"`{name}`" if name else "a tensor"
    return "a size" if type(leaf) is Symbolic else repr(leaf)[:60]


def _compare_tensors(old: Value, new: Value) -> str | None:
    if old.source is Source.COMPUTED:
        return None
    name = f"`{new.name}`" if new.name else "a tensor that the model holds"
    if (old.source, old.name) != (new.source, new.name):
        return f"it is given {name} in the place of another tensor"
    for field, index in _FIELDS.items():
        before, now = old.first_meta[index], new.first_meta[index]
        if before != now and not (field == "shape" and old.source is Source.ARGUMENT):
            return f"the {field} of {name} is {now}, not {before}"
    return None


def _compare(log: Log, old: Step, new: Step, value: Callable[[int], Value]) -> str:
    if old.name != new.name:
        return f"it calls `{new.name}`, not `{old.name}`"
    for mode, before, now in zip(
        ("gradient mode", "autocast", "autocast"), old.modes, new.modes, strict=True
    ):
        if before != now:
            return f"{mode} is {now}, not {before}"
    leaves = (list_leaves((step.args, step.kwargs)) for step in (old, new))
    for before, now in zip(*leaves, strict=False):
        if before != now and repr(before) != repr(now):
            was = _show(before, log.values.__getitem__)
            shown = _show(now, value)
            was = "another" if was == shown else was
            return f"`{new.name}` is given {shown}, not {was}"
        if type(now) is Use and (
            found := _compare_tensors(log.values[now.number], value(now.number))
        ):
            return found
    return f"`{new.name}` is called with other tensors or settings"


def describe_mismatch(
    log: Log, position: int, step: Step, value: Callable[[int], Value]
) -> str:
    """Why a call is not the one that the log has in its place. `value` describes
    the tensors of the new call."""
    path, file, line, *_ = step.location
    place = f"{os.path.basename(file)}:{line}" + (f" in `{path}`" if path else "")
    if position == len(log.steps):
        return f"{place}: the forward goes on to `{step.name}`"
    return f"{place}: {_compare(log, log.steps[position], step, value)}"
