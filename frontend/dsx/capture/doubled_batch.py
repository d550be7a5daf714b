"""The shapes and sizes that a log would have had with a batch twice as large."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection
from typing import Any

from dsx.capture.inference import Inference
from dsx.capture.lengths import Origin, find_origin
from dsx.capture.log import Kind, Log, Meta, Source, Step, Symbolic, Use
from dsx.capture.request import Request
from dsx.capture.structure import list_leaves
from dsx.capture.tracked import Expression, evaluate

READS = ("item", "__int__", "__float__", "tolist")
"""Python gets a number from these that may be a count; from the last, by adding up."""


def _double(meta: Meta, axis: int = 0) -> Meta:
    return meta.with_shape(
        tuple(2 * size if dim == axis else size for dim, size in enumerate(meta.shape))
    )


class Doubling:
    """The arguments `grown` are doubled along `axis`. Without `inference`, it takes
    whatever has rows to keep them."""

    def __init__(
        self,
        log: Log,
        request: Request,
        device: str,
        inference: Inference | None,
        grown: Collection[int],
        axis: int = 0,
    ) -> None:
        self._log, self._device, self._inference = log, device, inference
        self._passed, self._rows = request.list_numbers(), request.rows
        # The steps that do not take the doubled shapes.
        self.failures = 0
        self._metas = {
            number: _double(value.first_meta, axis)
            if number in grown
            else value.first_meta
            for number, value in enumerate(log.values)
            if value.source is not Source.COMPUTED
        }
        self._sizes: dict[int, tuple[Any, ...]] = {}
        # By file and line, the sizes that were asked for and grow.
        self._lengths = collections.defaultdict[tuple[str, int], list[float]](list)
        # And those that a loop asked of each row, of which only the sum grows.
        self._row_lengths = collections.defaultdict[tuple[str, int], list[float]](list)
        # The other sizes that became plain.
        self._constants: set[float] = set()

    def grows(self, number: int) -> bool:
        own = self._log.values[number].first_meta.shape
        return math.prod(self._metas[number].shape) > math.prod(own)

    def has_more_rows(self, number: int) -> bool:
        own = self._log.values[number].first_meta.shape
        return self._metas[number].shape[:1] > own[:1]

    def assume(self, number: int, grows: bool) -> None:
        own = self._log.values[number].first_meta
        self._metas[number] = _double(own) if grows else own

    def _read_size(self, leaf: Expression) -> Any:
        return self._sizes[leaf[1]][leaf[2] if leaf[0] == "size" else 0]

    def _infer(self, step: Step) -> Any:
        """The leaves of the step's result, with a `Meta` for each tensor."""
        if self._inference is None or step.kind is Kind.EAGER or step.function is None:
            return None
        metas = [self._metas[number] for number in step.reads]
        try:
            inferred = self._inference.infer(step, metas, self._read_size, self._device)
        except Exception:  # It has a size that did not double, or reads values.
            self.failures += 1
            return None
        leaves = list_leaves(inferred.result)
        return [inferred.metas[x.number] if type(x) is Use else x for x in leaves]

    def visit_op(self, step: Step, any_grows: bool) -> None:
        outline = list_leaves(step.result)
        found = self._infer(step) if step.made else None
        if found and len(found) == len(outline):
            pairs = zip(outline, found, strict=True)
            self._metas.update(
                {
                    own.number: meta
                    for own, meta in pairs
                    if type(own) is Use and own.number in step.made
                }
            )
        else:
            for number in step.made:
                self.assume(number, any_grows)

    def visit_query(
        self, position: int, step: Step, reads_count: bool, is_of_row: bool
    ) -> None:
        own = self._log.sizes[position]
        found: Any = own
        if not step.reads:
            if not self.find_power(step.args[0]):
                self._constants.add(self.evaluate(step.args[0]))
        elif step.name in READS:
            found = (own[0] * (2 if reads_count else 1),)
        elif (found := self._infer(step)) is None:
            has_rows = step.name != "size" or step.args[1:] in ((), (0,))
            grows = has_rows and self.grows(step.reads[0])
            found = [
                2 * size if grows and not dim else size for dim, size in enumerate(own)
            ]
        self._sizes[position] = tuple(found)
        line = step.location.file, step.location.line
        if grown := [a for a, b in zip(own, found, strict=False) if a != b and a]:
            self._lengths[line] += grown
        elif is_of_row:
            self._row_lengths[line] += own[:1]

    def _list_row_totals(self) -> set[float]:
        return {sum(x) for x in self._row_lengths.values() if len(x) == self._rows}

    def evaluate(self, leaf: Any) -> Any:
        """In the batch as it is."""
        return evaluate(getattr(leaf, "expression", leaf), self._log.read_size)

    def find_power(self, leaf: Any) -> int:
        """The sign of the degree of a number that remembers its origin."""
        if type(leaf) is not Symbolic:
            return 0
        own = abs(self.evaluate(leaf))
        if leaf.expression[0] == "add" and own in self._list_row_totals():
            return 1
        doubled = abs(evaluate(leaf.expression, self._read_size))
        return (doubled > own) - (doubled < own)

    def is_length(
        self, number: float, power: int, step: Step, or_multiple: bool
    ) -> bool:
        """Whether a plain number in the step is a growing size, to that power. Only its
        value and its line can tell."""
        if not number or number in self._passed:
            return False
        # A line may add up the lengths of a list's items.
        sizes = {x for each in self._lengths.values() for x in (*each, sum(each))}
        ratios = [
            number**power / size for size in sizes | self._list_row_totals() if size
        ]
        is_multiple = any(math.isclose(ratio, round(ratio) or 1) for ratio in ratios)
        is_equal = any(math.isclose(ratio, 1) for ratio in ratios)
        if not (is_equal or (is_multiple and or_multiple)):
            return False
        file = step.location.file
        lines = frozenset(
            line for each, line in (*self._lengths, *self._row_lengths) if each == file
        )
        origin = find_origin(file, step.location.line, number, lines)
        if origin is Origin.SIZE:
            return is_equal or number not in self._constants
        return origin is Origin.UNKNOWN and is_equal and or_multiple
