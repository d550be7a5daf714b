"""Follows values that are not finite through one replayed call, on one rank.

Many such values are harmless: a mask's infinities, or a branch that a `where` drops. So
each one only carries its origin, which matters if it reaches the loss or a gradient.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dsx.execution.journal import add_up
from dsx.native.program import Inspection

# What a value can be, from the least alarming on.
KINDS = ("finite", "-inf", "inf", "NaN")
_MINUS_INF, _INF, _NAN = range(1, 4)
_SOURCES = ("input", "weight", "cotangent", "receive")
_SINKS = ("output", "gradient")
# The operands in which an op takes -inf in its stride: masks, and a log-sum-exp.
_MASKS = {"attention": (3,), "attention_grad": (2, 6)}


def grade(tensor: Tensor) -> Tensor:
    """The index in `KINDS` of each element."""
    if tensor.is_complex():
        return torch.maximum(grade(tensor.real), grade(tensor.imag))
    tensor = tensor.float() if tensor.dtype.itemsize == 1 else tensor
    grades = tensor.isneginf().to(torch.uint8)
    return grades.masked_fill_(tensor.isposinf(), _INF).masked_fill_(
        tensor.isnan(), _NAN
    )


def _find_worst(tensor: Tensor) -> tuple[int, tuple[int, ...]]:
    """The grade of the worst element, and its place."""
    if not tensor.numel() or (tensor.dtype.itemsize > 1 and add_up(tensor).isfinite()):
        return 0, ()
    worst, index = grade(tensor).flatten().max(0)
    return int(worst), tuple(map(int, torch.unravel_index(index.cpu(), tensor.shape)))


@dataclasses.dataclass
class Origin:
    """`source` made or brought the value, and `user` is the first op that computed with
    it, or made it. Both are indices of inspections."""

    source: int
    user: int | None
    kind: int
    order: int
    # The row of the batch that it shows in, and whether that is sure.
    row: int | None = None
    is_row_sure: bool = False


class _Taint(NamedTuple):
    origin: Origin
    grade: int


class Sink(NamedTuple):
    inspection: Inspection
    origin: Origin
    is_scalar: bool
    # Whether it holds nothing worse than -inf.
    is_mask: bool


class Tracker:
    """It keeps copies of the operands of the inspection `wanted`.

    Attributes:
        sinks: the outputs and gradients that are not finite.
        sent: by the name of its message or collective.
        greatest: for each parameter, the greatest element of its finite gradients.
    """

    def __init__(self, rows: int, wanted: int | None = None) -> None:
        self._rows, self._wanted = rows, wanted
        self.inspections: dict[int, Inspection] = {}
        self._taints: dict[int, _Taint] = {}
        self._orders = itertools.count()
        self.sinks: list[Sink] = []
        self.sent: dict[tuple[str, str], Origin] = {}
        self.greatest: dict[str, float] = {}
        self.operands: list[Tensor] | None = None

    def use(self, inspections: Mapping[int, Inspection]) -> None:
        """Those of the program that runs next. A graph's programs share a forward."""
        self.inspections.update(inspections)

    def __call__(self, index: int, tensors: Sequence[Tensor]) -> None:
        inspection, (value, *operands) = self.inspections[index], tensors
        if index == self._wanted:
            self.operands = [each.to("cpu", copy=True) for each in operands]
        worst, place = _find_worst(value)
        if not worst:
            if inspection.op == "gradient" and value.numel():
                self.greatest[inspection.name] = float(value.abs().max())
            return
        origin = self._inherit(inspection, value, operands)
        if origin is None:
            is_brought = inspection.op in _SOURCES or inspection.moves
            user = None if is_brought else index
            origin = Origin(index, user, worst, next(self._orders))
        elif origin.user is None and self._computes(inspection):
            origin = dataclasses.replace(origin, user=index)
        self._note_row(origin, inspection, value, place)
        self._taints[index] = _Taint(origin, worst)
        if inspection.op == "send":
            self.sent[inspection.axis, inspection.name] = origin
        elif inspection.op in _SINKS:
            is_scalar, is_mask = value.dim() == 0, worst == _MINUS_INF
            self.sinks.append(Sink(inspection, origin, is_scalar, is_mask))

    @staticmethod
    def _computes(inspection: Inspection) -> bool:
        passes = (*_SOURCES, *_SINKS, "send", "cast")
        return not inspection.moves and inspection.op not in passes

    def _inherit(
        self, inspection: Inspection, value: Tensor, operands: list[Tensor]
    ) -> Origin | None:
        """The origin of the operand that explains the value, if one does."""
        sources = enumerate(map(int, inspection.sources))
        found = {n: self._taints[each] for n, each in sources if each in self._taints}
        for number in _MASKS.get(inspection.op, ()):
            if number in found and found[number].grade == _MINUS_INF:
                del found[number]
        least = _MINUS_INF
        if inspection.elementwise and found:
            is_spoilt = (own := grade(value)) > 0
            for number, (origin, _) in found.items():
                passed = grade(operands[number]) * is_spoilt
                if inspection.op == "select":
                    passed *= operands[0] == (number == 1)
                found[number] = _Taint(origin, int(passed.max()))
                own = own.masked_fill(passed > 0, 0)
            # It has made worse than a mask by itself.
            least = _INF if own.max() >= _INF else least
        causes = [taint for taint in found.values() if taint.grade >= least]
        best = min(
            causes, key=lambda x: (x.grade == _MINUS_INF, x.origin.order), default=None
        )
        return best.origin if best else None

    def _note_row(
        self,
        origin: Origin,
        inspection: Inspection,
        value: Tensor,
        place: tuple[int, ...],
    ) -> None:
        if inspection.batch_dim is None or origin.is_row_sure:
            return
        dim = int(inspection.batch_dim)
        if origin.row is None or not inspection.flattened:
            origin.row = place[dim] * self._rows // value.shape[dim]
            origin.is_row_sure = not inspection.flattened
