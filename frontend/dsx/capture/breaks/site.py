"""One call of an eager module in a graph, and how to make it on real tensors."""

from __future__ import annotations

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
from dsx.capture.watching import Place


class Operand(NamedTuple):
    """A tensor argument, or a symbolic number, which travels as a scalar."""

    device: torch.device
    requires_grad: bool
    # Its dimensions from the outermost in memory, on which a `view` may rely.
    order: tuple[int, ...]
    is_number: bool = False


class Outcome(NamedTuple):
    """What a call returned, and did to its arguments and to `Site.places`."""

    outline: Outline
    tensors: list[Tensor]


def find_order(strides: Sequence[int]) -> tuple[int, ...]:
    """An expanded tensor is made dense."""
    dims = range(len(strides))
    return tuple(dims if 0 in strides else sorted(dims, key=lambda d: -strides[d]))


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
    operands: list[Operand]
    # The attributes to which it assigns tensors that take a gradient.
    places: list[Place] = field(default_factory=list)
    # What the probes saw.
    outline: Outline = field(default_factory=lambda: Constant(None))
    differentiable: list[bool] = field(default_factory=list)
    is_static: bool = True
    # The outputs that get a cotangent, and the weights and operands a gradient.
    arriving: list[int] = field(default_factory=list)
    wanted: list[int] = field(default_factory=list)
    # Of its last forward on this rank.
    seconds: float | None = None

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
        outline = flatten((result, log.list_edits(), written, assigned), "", leaves)
        return Outcome(outline, [leaf for _, leaf in leaves])
