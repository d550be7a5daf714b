"""One call of an eager module in a graph, and how to make it on real tensors."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsx.capture.breaks.policy import Break
from dsx.capture.modes import Modes
from dsx.capture.recorder import Recorder
from dsx.capture.structure import (
    Constant,
    Container,
    Outline,
    flatten,
    list_fields,
    unflatten,
)
from dsx.capture.watch import MISSING, Place
from dsx.errors import Error
from dsx.native.memory import find_storage

Edits = dict[tuple[int, str, Any], Any]
"""New values, by the number of the container, the kind of member and its key."""


class Slots:
    """The distinct parameters of `module`, and each place of it that holds one.
    Other tensors can take those places for a while."""

    def __init__(self, module: nn.Module, recurse: bool = True) -> None:
        self.parameters = list(module.parameters(recurse))
        numbers = {id(p): number for number, p in enumerate(self.parameters)}
        self._places = [
            (owner._parameters, key, numbers[id(parameter)])
            for owner in (module.modules() if recurse else [module])
            for key, parameter in owner._parameters.items()
            if parameter is not None
        ]

    def dress(self, weights: Sequence[Tensor]) -> None:
        """Models mark their parameters with attributes, and ask if they are ones."""
        for weight, parameter in zip(weights, self.parameters, strict=True):
            for key, value in vars(parameter).items():
                if isinstance(value, (int, float, str)):
                    vars(weight)[key] = value
            vars(weight)["_is_param"] = True

    @contextlib.contextmanager
    def filled(self, weights: Sequence[Tensor]) -> Iterator[None]:
        before = [table[key] for table, key, _ in self._places]
        for table, key, number in self._places:
            table[key] = weights[number]  # type: ignore[assignment]
        try:
            yield
        finally:
            for (table, key, _), parameter in zip(self._places, before, strict=True):
                table[key] = parameter


def list_containers(outline: Outline, value: Any) -> Iterator[Any]:
    """In an order that is the same for all values of one outline."""
    if not isinstance(outline, Container):
        return
    yield value
    for key, item in outline.items.items():
        member = dict.get(value, key) if isinstance(value, dict) else value[key]
        yield from list_containers(item, member)
    for name, attribute in outline.attributes.items():
        yield from list_containers(attribute, list_fields(value)[name])


def _list_members(containers: list[Any]) -> Edits:
    members: Edits = {}
    for number, container in enumerate(containers):
        if isinstance(container, list):
            members[number, "list", None] = list(container)
        elif isinstance(container, dict):
            members.update({(number, "item", k): v for k, v in dict.items(container)})
        for name, value in list_fields(container).items():
            members[number, "attribute", name] = value
    return members


class _EditLog:
    """The changes that a call makes to containers among its arguments, as a cache."""

    def __init__(self, containers: list[Any]) -> None:
        self._containers = containers
        self._before = _list_members(containers)

    def list_edits(self) -> Edits:
        now, edits = _list_members(self._containers), {}
        for key in self._before | now:
            old, new = self._before.get(key, MISSING), now.get(key, MISSING)
            if key[1] == "list":
                same = list(map(id, old)) == list(map(id, new))
            else:
                same = old is new
            if not same:
                edits[key] = new
        return edits


def apply_edits(containers: list[Any], edits: Edits) -> None:
    for (number, kind, key), value in edits.items():
        container = containers[number]
        if kind == "list":
            container[:] = value
        elif kind == "item" and value is MISSING:
            del container[key]
        elif kind == "item":
            container[key] = value
        elif value is MISSING:
            object.__delattr__(container, key)
        else:
            object.__setattr__(container, key, value)


class Operand(NamedTuple):
    """A tensor argument, or a symbolic number, which travels as a scalar."""

    device: torch.device
    requires_grad: bool
    # Its dimensions from the outermost in memory, on which a `view` may rely.
    order: tuple[int, ...]
    is_number: bool = False


class Outcome(NamedTuple):
    """What a call returned, what it did to its arguments and to `Site.places`, and
    which of its tensors are views of which operands."""

    outline: Outline
    tensors: list[Tensor]


def find_dtype(number: Any) -> torch.dtype:
    """That of the scalar as which a number travels."""
    return torch.float64 if isinstance(number, float | torch.SymFloat) else torch.int64


def carries_gradient(value: Any) -> bool:
    leaves: list[tuple[str, Any]] = []
    flatten(value, "", leaves)
    return any(getattr(leaf, "grad_fn", None) is not None for _, leaf in leaves)


def _copy_in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    dense = tensor.permute(order).clone(memory_format=torch.contiguous_format)
    return dense.permute([order.index(dim) for dim in range(len(order))])


@dataclass(eq=False)
class Site:
    module: nn.Module
    path: str
    cause: Break
    slots: Slots
    device: torch.device
    modes: Modes
    arguments: Outline
    # For each leaf of the arguments, its operand.
    leaves: list[int]
    operands: list[Operand] = field(default_factory=list)
    # The attributes to which it assigns tensors that take a gradient.
    places: list[Place] = field(default_factory=list)
    # What the probes saw.
    outline: Outline = field(default_factory=lambda: Constant(None))
    shapes: list[tuple[Any, ...]] = field(default_factory=list)
    differentiable: list[bool] = field(default_factory=list)
    is_static: bool = True
    # The outputs that get a cotangent, and the weights and operands a gradient.
    arriving: list[int] = field(default_factory=list)
    wanted: list[int] = field(default_factory=list)
    # Of its last forward on this rank.
    seconds: float | None = None
    flops: float | None = None

    def copy(self, **changes: Any) -> Site:
        return dataclasses.replace(self, **changes)

    def note_cost(self, seconds: float, flops: float) -> None:
        self.seconds, self.flops = seconds, flops

    def find_places(self, writes: Iterable[tuple[Place, Any]]) -> bool:
        """Among a probe's `writes`. Later calls return what those places hold."""
        self.places = [place for place, value in writes if carries_gradient(value)]
        return bool(self.places)

    def record_backward(
        self,
        recorder: Recorder,
        operands: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        needs: Sequence[bool],
    ) -> dict[int, Tensor]:
        """The gradients by the index in `operands`, which start with the weights."""
        self.arriving = [i for i, grad in enumerate(grads) if grad is not None]
        self.wanted = [i for i, wants in enumerate(needs) if wants]
        if not self.arriving:
            return {}
        results = {i: recorder.dense_like(operands[i]) for i in self.wanted}
        weights = operands[: len(self.slots.parameters)]
        args = [self, weights, [grads[index] for index in self.arriving]]
        recorder.emit("dsx.eager_grad", args, list(results.values()))
        return results

    def __call__(self, *operands: Any) -> tuple[Tensor, ...]:
        """For a call that has turned eager, whose Python has had stand-ins for
        these."""
        weights = Slots(self.module).parameters
        tensors = [
            x if torch.is_tensor(x) else torch.tensor(x, dtype=find_dtype(x))
            for x in operands
        ]
        outcome = self.call(weights, tensors)
        if (
            outcome.outline != self.outline
            or [tuple(t.shape) for t in outcome.tensors] != self.shapes
        ):
            raise Error(
                f"`{self.path}` did not return what it had on other data, in a call "
                "that dsx cannot take back; repeat the call"
            )
        return tuple(outcome.tensors)

    def call(self, weights: Sequence[Tensor], operands: Sequence[Tensor]) -> Outcome:
        """The module gets copies of `operands`, which it may keep or change."""
        with self.modes.applied(self.device.type), self.slots.filled(weights):
            with torch.enable_grad():
                values: list[Any] = [
                    given.item()
                    if operand.is_number
                    else _copy_in_order(given.to(operand.device), operand.order)
                    for given, operand in zip(operands, self.operands, strict=True)
                ]
            given = unflatten(self.arguments, (values[i] for i in self.leaves))
            log = _EditLog(list(list_containers(self.arguments, given)))
            versions = {
                i: v._version for i, v in enumerate(values) if torch.is_tensor(v)
            }
            # The trace has been through any `__call__` of a subclass.
            result = nn.Module.__call__(self.module, *given[0], **given[1])
        written = {i: values[i] for i, v in versions.items() if values[i]._version != v}
        assigned = [table.get(key) for table, key in self.places]
        leaves: list[tuple[str, Any]] = []
        flatten(result, "", leaves)
        memory = {find_storage(values[i]): i for i in versions.keys() - written.keys()}
        views = [
            (n, memory[find_storage(t)])
            for n, (_, t) in enumerate(leaves)
            if find_storage(t) in memory
        ]
        leaves.clear()
        outline = flatten(
            (result, log.list_edits(), written, assigned, views), "", leaves
        )
        return Outcome(outline, [leaf for _, leaf in leaves])
