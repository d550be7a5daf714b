"""Finds the terms of a loss in a log.

A term of degree 1 adds up over micro-batches. One of degree 0 that divides by a count
is weighted by that.
"""

import collections
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from dsx.capture.degrees import Basis, Count, Degrees, Node, list_addends
from dsx.capture.doubled_batch import Doubling
from dsx.capture.inference import Inference
from dsx.capture.locations import Location
from dsx.capture.log import Log, Source, Step
from dsx.capture.request import COUNT, Request

_DIVISOR = (
    "divides a sum by {}, and dsx.forward_backward cannot tell whether that would grow "
    "with the batch. If it would, write the term with .mean(); if not, pass the "
    "divisor to the model as a number"
)
SAMPLES_OR_VIEWS = (
    "and dsx.forward_backward cannot tell whether that list holds samples or views of "
    "one batch. Pass views as a tuple; for samples, call the model and backward() for "
    "each micro-batch"
)


@dataclass
class Term:
    """Without a count, one that is no sum is weighted by rows."""

    location: Location
    # That of the step which gives it.
    position: int = -1
    is_sum: bool = False
    count: Count | None = None
    # The name of that count, in all micro-batches and on all ranks.
    key: str = ""
    # Whether it takes the count over all micro-batches in the place of its own.
    is_quotient: bool = False
    # Why its weight cannot be told, if it cannot.
    doubt: str = ""

    @property
    def is_by_rows(self) -> bool:
        return self.count is None and not self.is_sum

    def describe(self) -> str:
        by = f"weighted by {self.count.basis.value if self.count else 'rows'}"
        return "a sum, not weighted" if self.is_sum else by


class Terms(NamedTuple):
    """Those of the tensor `loss`, once the log had `end` steps."""

    loss: int
    end: int
    root: Node
    items: list[Term]


def _list_terms(node: Node, log: Log, seen: set[Node]) -> Iterator[Term]:
    if node in seen:
        return
    seen.add(node)
    step = log.steps[node.position] if node.position >= 0 else None
    location = step.location if step else Location("", "", 0)
    if step is not None and node.is_split and not node.is_quotient:
        for part in node.list_parts(step).values():
            yield from _list_terms(part, log, seen)
        yield from (Term(location) for _ in list_addends(step))
        return
    is_known = node.from_batch and not node.is_mixed
    count = node.count if is_known and node.degree == 0 else None
    yield Term(
        log.steps[count.position].location if count else location,
        node.position,
        is_known and node.degree == 1,
        count,
        is_quotient=node.is_quotient and node.is_split,
    )


def _name_counts(terms: Collection[Term]) -> None:
    """By their lines, since some micro-batches may lack a term."""
    by_line = collections.defaultdict[str, list[Any]](list)
    for term in terms:
        if (count := term.count) is not None:
            line = f"{os.path.basename(term.location.file)}:{term.location.line}"
            own = count if count.identity is None else count.identity
            if own not in by_line[line]:
                by_line[line].append(own)
            term.key = f"{line}:{by_line[line].index(own)}"


class _Search:
    """Tries ways of doubling the batch, which nothing declares."""

    def __init__(self, log: Log, request: Request, device: str) -> None:
        self._log, self._request, self._device = log, request, device
        self._shapes = {
            number: value.first_meta.shape
            for number, value in enumerate(log.values)
            if value.source is Source.ARGUMENT
            and value.first_meta.shape
            and value.name != COUNT
            and request.selections.get(value.name or "", True)
        }
        rows = request.rows
        self._with_rows = [
            number
            for number, shape in self._shapes.items()
            if (rows and shape[0] % rows == 0)
            or log.values[number].name in request.selections
        ]

    def _double(
        self, inference: Inference | None, grown: Collection[int], axis: int = 0
    ) -> Degrees:
        log, request = self._log, self._request
        doubling = Doubling(log, request, self._device, inference, grown, axis)
        return Degrees(log, request.rows, doubling)

    def guess(self) -> Degrees:
        return self._double(None, self._with_rows)

    def double_rows(self, inference: Inference) -> Degrees:
        """Other arguments may grow too, as the boxes in images do, or may not, as a
        mask that all rows share."""
        choices = [list(self._shapes), self._with_rows]
        tries = [
            self._double(inference, each)
            for each in choices[choices[0] == choices[1] :]
        ]
        return min(tries, key=lambda each: each.doubling.failures)

    def double_columns(self, inference: Inference) -> Degrees | None:
        """If the first tensor may have its tokens first, or be one packed row."""
        first = next((x for x in self._request.tensors.values() if x.dim()), None)
        if first is None or first.dim() != 2 + first.is_floating_point():
            return None
        alike = [n for n, shape in self._shapes.items() if shape[:2] == first.shape[:2]]
        return self._double(inference, alike, axis=1)


def _divides_by_size(degrees: Degrees, position: int) -> bool:
    """Whether it is a scalar sum over a size."""
    node = degrees.results[position]
    if node.degree != 0 or node.count is None or node.count.basis is not Basis.NUMBER:
        return False
    return degrees.results[node.count.position].is_scalar


def _divides_by_list(step: Step, request: Request) -> bool:
    """By the length of one among the arguments, whose items may be the rows."""
    is_division = "div" in step.name and "len(" in step.location.quote()
    return is_division and step.args[-1] in map(len, request.find_lists())


def _list_arguments(log: Log, position: int) -> set[str | None]:
    """The names of those on which the step at `position` depends."""
    roots = {log.values[number].root for number in log.steps[position].reads}
    for step in reversed(log.steps[:position]):
        results = (log.values[number].root for number in (*step.made, *step.writes))
        if not roots.isdisjoint(results):
            roots.update(log.values[number].root for number in step.reads)
    return {
        log.values[n].name for n in roots if log.values[n].source is Source.ARGUMENT
    }


def find_terms(
    log: Log, loss: int, request: Request, device: str, inference: Inference
) -> Terms:
    search = _Search(log, request, device)
    root = search.guess().nodes[loss]
    # The usual loss needs no shapes to be told.
    is_usual = root.count is not None and root.count.basis is Basis.TARGETS
    if root.splits or root.degree != 0 or not is_usual:
        root = search.double_rows(inference).nodes[loss]
    terms = list(_list_terms(root, log, set()))
    _name_counts(terms)
    sums = [term for term in terms if term.is_sum]
    across = search.double_columns(inference) if sums else None
    for term in sums:
        if across is not None and _divides_by_size(across, term.position):
            term.doubt = _DIVISOR.format("the size of dimension 1")
        elif _divides_by_list(log.steps[term.position], request):
            term.doubt = _DIVISOR.format("the length of a list")
    if lists := request.list_items():
        for term in (t for t in terms if not t.is_sum and t.position >= 0):
            names = _list_arguments(log, term.position)
            if any(sum(bool(item & names) for item in each) == 1 for each in lists):
                term.doubt = f"is of one item in a list, {SAMPLES_OR_VIEWS}"
    return Terms(loss, len(log.steps), root, terms)
