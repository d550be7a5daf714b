"""One call of an eager module in a graph, and how to make it on real tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsx.capture.breaks.edits import EditLog, list_containers
from dsx.capture.breaks.policy import Break
from dsx.capture.breaks.slots import Slots
from dsx.capture.modes import Modes
from dsx.capture.structure import Constant, Outline, flatten, unflatten
from dsx.capture.watch import Place
from dsx.errors import Error
from dsx.native.memory import find_storage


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

    def copy(self, **changes: Any) -> Site:
        return dataclasses.replace(self, **changes)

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
            log = EditLog(list(list_containers(self.arguments, given)))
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
