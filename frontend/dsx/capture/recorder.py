"""Records the ATen ops that run on fake tensors, as a list free of mutation.

Each tensor is a chain of views of a storage. A write through a view is scattered
back into the storage's value, and a read replays the views that this made stale.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    FakeTensor,
    FakeTensorMode,
    unset_fake_temporarily,
)
from torch.utils._mode_utils import no_dispatch

from dsx.capture import measured
from dsx.capture.locations import Location
from dsx.capture.modes import DispatchMode
from dsx.capture.monkeypatch import assigned
from dsx.capture.signals import (
    Unshareable,
    UntraceableError,
    WholeModelError,
    attribute,
)

aten = torch.ops.aten
_SQUEEZES = (aten.squeeze, aten.squeeze_, aten.squeeze_copy)
COLLECTIVES = (
    "c10d",
    "c10d_functional",
    "_c10d_functional",
    "_c10d_functional_autograd",
)
# These belong to a function as a whole, and to no line of the model.
_BOUNDARIES = {
    f"dsx.{name}"
    for name in (
        "input",
        "weight",
        "output",
        "assign",
        "cotangent",
        "input_grad",
        "gradient",
    )
}


class Abilities(NamedTuple):
    """What a graph may hold. A pipeline could not be cut where a size is measured, and
    a script's collective is meant for ranks that each have a batch of their own."""

    measures: bool = True
    communicates: bool = False


class Ref:
    """The value that a tensor had at one point of the trace."""

    __slots__ = ("dtype", "shape")

    def __init__(self, like: torch.Tensor | Ref) -> None:
        self.dtype: torch.dtype = like.dtype
        self.shape: tuple[Any, ...] = tuple(like.shape)


@dataclass(eq=False)
class Node:
    """An ATen op with all its schema's arguments, or a `dsx.` step of our own."""

    op: OpOverload | str
    args: list[Any]
    results: list[Ref | None]
    location: Location | None
    # The new values of the tensors that the op writes to, by argument position.
    updates: dict[int, list[Ref]] = field(default_factory=dict)


@dataclass(eq=False)
class Storage:
    value: Ref
    writes: int = 0
    # A block's function returns copies, so the aliases that it made must not change.
    aliased_by: type | None = None


class View(NamedTuple):
    node: Node
    result: int


@dataclass(eq=False)
class Slot:
    tensor: torch.Tensor  # Keeps the id, by which slots are found, in use.
    storage: Storage
    views: tuple[View, ...]
    value: Ref
    writes: int


class Recording:
    """The nodes of one function, and the tensors that belong to it."""

    def __init__(self, block: type | None = None) -> None:
        self.block = block
        self.nodes: list[Node] = []
        self.slots: dict[int, Slot] = {}
        # The positions that each mask has selected. See `measured`.
        self.selections: dict[Hashable, torch.Tensor] = {}

    def define(self, tensor: torch.Tensor) -> Ref:
        value = Ref(tensor)
        self.slots[id(tensor)] = Slot(tensor, Storage(value), (), value, 0)
        return value


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [map_nested(function, item) for item in value]
    return function(value)


def _flat(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in _flat(item)]
    return [value]


@functools.cache
def _parameters(op: OpOverload) -> list[tuple[str, Any, bool]]:
    """The name and default of each argument, and whether the op writes to it."""
    return [
        (a.name, a.default_value, a.alias_info is not None and a.alias_info.is_write)
        for a in op._schema.arguments
    ]


def _slice_bounds(size: Any, start: Any, end: Any) -> list[Any]:
    """Clamps a slice to its dimension. Each comparison becomes a guard."""
    start = 0 if start is None else start
    if end is None or (isinstance(end, int) and end >= 2**62):
        end = size
    start, end = (bound + size if bound < 0 else bound for bound in (start, end))
    start = 0 if start < 0 else size if start > size else start
    return [start, start if end < start else size if end > size else end]


def _drop_unwanted(op: OpOverload, args: list[Any], result: Any) -> Any:
    """A fake kernel may return gradients that the real one is told to leave out."""
    for (name, _, _), mask in zip(_parameters(op), args, strict=True):
        if name in ("output_mask", "grad_input_mask") and len(mask) == len(result):
            return tuple(x if on else None for x, on in zip(result, mask, strict=True))
    return result


def _guard_sizes(op: OpOverload, args: list[Any]) -> None:
    """Guards the views whose meaning, and not just speed, depends on a size."""
    if op is aten.slice.Tensor:
        args[2:4] = _slice_bounds(args[0].shape[args[1]], *args[2:4])
    elif op is aten.slice_backward.default:
        args[3:5] = _slice_bounds(args[1][args[2]], *args[3:5])
    elif op is aten.select.int:
        size = args[0].shape[args[1]]
        args[2] = args[2] + size if args[2] < 0 else args[2]
        if not 0 <= args[2] < size:
            raise IndexError(f"an index is out of range for dimension {args[1]}")
    elif op.overloadpacket in _SQUEEZES and args[0].dim():
        for dim in _flat(args[1]) if len(args) > 1 else range(args[0].dim()):
            bool(args[0].shape[dim] == 1)


def _without_kernel_guards(op: OpOverload, args: list[Any]) -> Any:
    """A convolution picks its kernel by size, which changes only its strides."""
    if op.overloadpacket in (aten.convolution, aten.convolution_backward):
        return args[0].fake_mode.shape_env.suppress_guards()
    return contextlib.nullcontext()


def _is_same_layout(tensor: torch.Tensor, shape: Any, strides: Any, start: Any) -> bool:
    """Whether `as_strided` would leave every element where it is."""
    return (
        list(tensor.shape) == list(shape)
        and (start is None or start == tensor.storage_offset())
        and all(
            old == new or size == 1
            for size, old, new in zip(shape, tensor.stride(), strides, strict=True)
        )
    )


def refuse_collective(op: Any) -> None:
    if op.namespace in COLLECTIVES:
        raise WholeModelError(
            "ranks communicate here, and a graph holds only blocking collectives over "
            "all ranks, if none share a batch; do that outside the forward"
        )


class Recorder(DispatchMode):
    """Appends to `recording`. `adopt` gives the stand-in of any other tensor, and
    `measure` the length of a selection from that many elements."""

    def __init__(
        self,
        fake_mode: FakeTensorMode,
        adopt: Callable[[torch.Tensor], torch.Tensor],
        abilities: Abilities,
        measure: Callable[[Any], Any],
    ) -> None:
        super().__init__()
        self.fake_mode, self.abilities, self.measure = fake_mode, abilities, measure
        self.recording = Recording()
        self.location: Location | None = None
        self._in_backward = False
        # Of the op whose backward ran last.
        self._backward_location = Location("", "", 0)
        self._adopt = adopt
        self._sequence_numbers: list[int] = []
        self._locations: list[Location] = []

    def into(self, recording: Recording) -> contextlib.AbstractContextManager[None]:
        return assigned(self, "recording", recording)

    @contextlib.contextmanager
    def differentiating(self) -> Iterator[None]:
        """From here on, ops and errors lie at the op whose backward is running."""
        self._in_backward = True
        try:
            yield
        except Exception as error:
            attribute(error, self._backward_location.path, self._backward_location)
            raise

    def blank(
        self, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """A fake tensor that no node has produced yet. It is dense by default."""
        # Made directly: through the dispatcher it takes ten times as long.
        with torch._C.DisableTorchFunction(), no_dispatch(), no_python_dispatcher():
            if strides is None:
                meta = torch.empty(shape, dtype=dtype, device="meta")
            else:
                meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            return FakeTensor(self.fake_mode, meta, device)

    def blank_like(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.blank(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    def dense_like(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.blank(tensor.shape, None, tensor.dtype, tensor.device)

    def move_to(self, location: Location) -> None:
        """Sets the location of the next ops, and of the autograd nodes they make."""
        self.location = location
        self._sequence_numbers.append(torch._C._autograd._get_sequence_nr())
        self._locations.append(location)

    def _here(self) -> Location | None:
        node = torch._C._current_autograd_node() if self._in_backward else None
        if node is None or not self._locations:
            return None if self._in_backward else self.location
        index = bisect.bisect_right(self._sequence_numbers, node._sequence_nr())
        self._backward_location = self._locations[index - 1]
        return self._locations[index - 1]._replace(backward=True)

    def emit(
        self, op: str, args: Sequence[Any], outputs: Sequence[torch.Tensor] = ()
    ) -> Node:
        """Records one of our own steps, whose results are the blank `outputs`."""
        values = map_nested(self._argument, args)
        location = None if op in _BOUNDARIES else self._here()
        node = Node(op, values, [*map(self.recording.define, outputs)], location)
        self.recording.nodes.append(node)
        return node

    def slot(self, tensor: torch.Tensor) -> Slot:
        return self.recording.slots[id(self._own(tensor))]

    def read(self, tensor: torch.Tensor) -> Ref:
        slot = self.slot(tensor)
        if slot.writes != slot.storage.writes:
            slot.value = self._replay(slot.storage, slot.views)[-1]
            slot.writes = slot.storage.writes
        return slot.value

    def write(self, tensor: torch.Tensor, value: Ref) -> None:
        slot = self.slot(tensor)
        if slot.storage.aliased_by is not None:
            reason = "a view that it returns is changed in place"
            raise Unshareable(slot.storage.aliased_by, reason)
        slot.value = value
        parents = self._replay(slot.storage, slot.views[:-1]) if slot.views else []
        for (view, result), parent in zip(slot.views[::-1], parents[::-1], strict=True):
            args = [parent, value, view, result]
            value = Ref(parent)
            self.recording.nodes.append(
                Node("dsx.scatter", args, [value], self._here())
            )
        slot.storage.value = value
        slot.storage.writes += 1
        slot.writes = slot.storage.writes

    def _replay(self, storage: Storage, views: tuple[View, ...]) -> list[Ref]:
        values = [storage.value]
        for view, index in views:
            results = [Ref(r) for r in view.results if r is not None]
            args = [values[-1], *view.args[1:]]
            self.recording.nodes.append(Node(view.op, args, [*results], view.location))
            values.append(results[index])
        return values

    def _own(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and id(value) not in self.recording.slots:
            return self._adopt(value)
        return value

    def _argument(self, value: Any) -> Any:
        return self.read(value) if isinstance(value, torch.Tensor) else value

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if func is aten.lift_fresh.default and id(args[0]) not in self.recording.slots:
            return self._literal(args[0])
        if self._in_backward:
            self._here()
        refuse_collective(func)
        if not isinstance(func, OpOverload):
            raise UntraceableError(f"{func} is not supported; use plain tensor ops")
        parameters = _parameters(func)
        given = [*args, *(kwargs.get(n, d) for n, d, _ in parameters[len(args) :])]
        given = map_nested(self._own, given)
        if func in measured.OPS and self.abilities.measures:
            result = measured.rewrite(self, func, given)
            if result is not measured.NOT_MEASURED:
                return result
        _guard_sizes(func, given)
        count = sum(not a.kwarg_only for a in func._schema.arguments)
        named = {
            name: value
            for (name, _, _), value in zip(parameters, given, strict=True)
            if name in kwargs
        }
        count = count if func is aten.slice.Tensor else len(args)
        values = map_nested(self._argument, given)
        op = self._without_strides(func, given)
        with _without_kernel_guards(func, given):
            result = _drop_unwanted(func, given, func(*given[:count], **named))
        self._record(op, given, values if op is func else values[:1], result)
        return result

    def _without_strides(self, op: OpOverload, args: list[Any]) -> OpOverload:
        if op.overloadpacket in (aten.as_strided, aten.as_strided_):
            if _is_same_layout(*args):
                return aten.alias.default
        elif op.overloadpacket not in (aten.set_, aten.resize_, aten.resize_as_):
            return op
        raise UntraceableError(
            f"{op} depends on how a tensor lies in memory; "
            "use view, permute, slicing or unfold"
        )

    def _literal(self, real: torch.Tensor) -> torch.Tensor:
        fake = aten.lift_fresh.default(real)
        with unset_fake_temporarily():
            self.emit("dsx.literal", [real.reshape(-1).tolist()], [fake])
        return fake

    def _record(
        self, op: OpOverload, given: list[Any], values: list[Any], result: Any
    ) -> None:
        node = Node(op, values, [], self._here())
        outputs = _flat(result) if op._schema.returns else []
        if op.overloadpacket in (aten.split, aten.unsafe_split):
            # Only here is the number of pieces known, if the size is a symbol.
            node.op = aten.split_with_sizes.default
            values[1] = [piece.shape[values[2]] for piece in outputs]
        if op.is_view or torch.Tag.inplace_view in op.tags:
            parent = self.slot(given[0])
            for index, tensor in enumerate(outputs):
                node.results.append(value := Ref(tensor))
                views = (*parent.views, View(node, index))
                self.recording.slots[id(tensor)] = Slot(
                    tensor, parent.storage, views, value, parent.storage.writes
                )
            self.recording.nodes.append(node)
            return
        written = {
            position: _flat(given[position])
            for position, (_, _, writes) in enumerate(_parameters(op))
            if writes and given[position] is not None
        }
        if outputs and not written and not any(map(torch.is_tensor, outputs)):
            return  # A question about sizes.
        changed = {id(tensor) for tensors in written.values() for tensor in tensors}
        node.results = [
            self.recording.define(tensor)
            if isinstance(tensor, torch.Tensor) and id(tensor) not in changed
            else None
            for tensor in outputs
        ]
        self.recording.nodes.append(node)
        for position, tensors in written.items():
            node.updates[position] = [Ref(tensor) for tensor in tensors]
            for tensor, value in zip(tensors, node.updates[position], strict=True):
                self.write(tensor, value)
