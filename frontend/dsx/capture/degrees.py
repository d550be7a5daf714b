"""Finds how each tensor of a log depends on the size of the batch.

A value's degree is the power of 2 by which a batch twice as large would multiply it: 1
for a sum over rows or tokens, and 0 for a mean.
"""

from __future__ import annotations

import enum
import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from dsx.capture.doubled_batch import Doubling
from dsx.capture.log import Kind, Log, Source, Step, Symbolic, Use
from dsx.capture.numbers import find_stem
from dsx.capture.request import COUNT
from dsx.capture.structure import list_leaves

MOST_TERMS = 64
"""In a vector that is taken apart."""

ADDS = {"add", "sub", "rsub"}
FLOORS = {"clamp", "clip", "clamp_min", "maximum", "max"}
GUARDS = {"where", "masked_fill", "nan_to_num"}
_MAKERS = {"tensor", "as_tensor", "new_tensor"}
_COPIES = {
    *("to", "float", "double", "half", "bfloat16", "long", "int", "type", "type_as"),
    *("clone", "contiguous", "detach", "data", "cpu", "cuda", "neg", "getitem"),
    *("view", "reshape", "squeeze", "unsqueeze", "flatten", "t", "transpose"),
}
_JOINS = {"stack", "cat", "concat"}
_COLLECTS = ADDS | _JOINS | {"setitem"}
_DIVISIONS = {"div", "truediv", "true_divide", "divide"}
_PRODUCTS = _DIVISIONS | {"mul", "multiply", "reciprocal"}
_SUMS = {"sum", "nansum", "count_nonzero"}
_LINEAR = _COPIES | _COLLECTS | _MAKERS | _SUMS | {"mean"}
_CONTRACTIONS = {
    *("matmul", "mm", "mv", "dot", "inner"),
    *("einsum", "tensordot", "bincount"),
}
_LIKELIHOODS = ("cross_entropy", "nll_loss")
_BY_ELEMENT = {
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
    *("kl_div", "poisson_nll_loss"),
}


class Basis(enum.Enum):
    """What a term is divided by."""

    TARGETS = "its targets"
    ELEMENTS = "the elements of its mean"
    NUMBER = "the size that it is divided by"
    TENSOR = "the count that it is divided by"


@dataclass(eq=False)
class Count:
    """It is an argument of the step at `position`, or follows from those."""

    basis: Basis
    position: int
    # The tensor whose elements are counted, or multiply the count in `node`.
    number: int = -1
    # The place of the number among the arguments, to the power of `power`.
    leaf: Any = None
    power: int = 1
    node: Node | None = None
    # Equal if the turns of a loop divide by the same thing. None if it is its own.
    identity: Any = None


@dataclass(eq=False)
class Node:
    """A tensor, from one step that changes it to the next."""

    # The tensor that has these values at the end, if any has.
    holder: int | None
    elements: int
    is_condition: bool
    position: int = -1
    from_batch: bool = False
    from_weights: bool = False
    grows: bool = False
    # The one row of the batch that it was computed from, if the Python picked that.
    row: int | None = None
    # Equal for tensors that are computed alike, without weights.
    identity: int = 0
    # None if doubling does not multiply it by anything.
    degree: float | None = 0
    count: Count | None = None
    # Whether it is a linear function of parts that need different weights, or of a
    # quotient whose divisor is to be replaced.
    splits: bool = False
    # Whether those parts differ in their degrees.
    is_mixed: bool = False
    is_quotient: bool = False
    operands: dict[int, Node] = field(default_factory=dict)
    # Whether it can be computed again from them.
    is_readable: bool = False

    @property
    def is_scalar(self) -> bool:
        return self.elements == 1

    @property
    def is_small(self) -> bool:
        return not self.grows and self.elements <= MOST_TERMS

    @property
    def is_split(self) -> bool:
        return self.splits and self.is_readable

    def list_parts(self, step: Step) -> dict[int, Node]:
        """The operands that are weighted each by itself, if it splits."""
        collects = find_stem(step.name) in _COLLECTS
        return {
            number: each
            for number, each in self.operands.items()
            if collects or (each.from_batch and not each.is_condition)
        }


def is_loss_function(step: Step) -> bool:
    is_named = (
        step.name.endswith("_loss")
        or "cross_entropy" in step.name
        or step.name == "kl_div"
    )
    return (
        is_named and getattr(step.function, "__module__", "") == "torch.nn.functional"
    )


def bind_loss(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    if given.get("size_average") is not None or given.get("reduce") is not None:
        legacy = torch.nn._reduction.legacy_get_string
        given["reduction"] = legacy(given["size_average"], given["reduce"], False)
    return given


def list_addends(step: Step) -> Iterator[int]:
    """The places, counted from 1, of the Python numbers that an addition adds."""
    for place, leaf in enumerate(step.args[:2], 1):
        if find_stem(step.name) in ADDS and type(leaf) is not Use and leaf != 0:
            yield place


def _list_picked_rows(log: Log, step: Step, rows: int) -> list[int]:
    """For each result of `x[i]` or `for row in x`, if `x` has that many."""
    if step.name not in ("__getitem__", "unbind") or not step.made:
        return []
    if log.values[step.reads[0]].first_meta.shape[:1] != (rows,):
        return []
    given = step.args[1] if step.args[1:] else step.kwargs.get("dim", 0)
    if step.name == "unbind":
        return list(range(rows)) if given == 0 else []
    first = given[0] if isinstance(given, tuple) and given else given
    return [first % rows] if type(first) is int else []


class Degrees:
    """`nodes` has the last of each tensor, and `results` one for each step."""

    def __init__(self, log: Log, rows: int, doubling: Doubling) -> None:
        self._log, self._rows, self.doubling = log, rows, doubling
        picked = {
            row for step in log.steps for row in _list_picked_rows(log, step, rows)
        }
        # A larger batch would then have more turns of a loop, and not larger tensors.
        self._loops = len(picked) == rows > 1
        self.nodes: dict[int, Node] = {}
        self.results: dict[int, Node] = {}
        for number, value in enumerate(log.values):
            if value.source is Source.COMPUTED:
                continue
            meta = value.first_meta
            node = self.nodes[number] = self._make_node(number)
            node.identity = number
            node.from_weights = value.source is Source.PARAMETER or (
                value.source is Source.HELD and meta.requires_grad
            )
            is_argument = value.source is Source.ARGUMENT and value.name != COUNT
            node.from_batch = is_argument and bool(meta.shape)
        for position, step in enumerate(log.steps):
            if step.kind is Kind.SIZE:
                self._visit_query(position, step)
            elif step.kind in (Kind.OP, Kind.EAGER):
                self._visit(position, step)
        # Only now is it known which tensors keep their values.
        for node in self.results.values():
            node.is_readable = all(
                each.is_split or (each.is_small and each.holder is not None)
                for each in node.operands.values()
            )

    def _make_node(self, number: int) -> Node:
        meta = self._log.values[number].first_meta
        node = Node(number, math.prod(meta.shape), meta.dtype == torch.bool)
        node.grows = self.doubling.grows(number)
        return node

    def _visit_query(self, position: int, step: Step) -> None:
        reads_count = is_of_row = False
        if step.reads:
            node = self.nodes[step.reads[0]]
            is_of_row = self._loops and node.row is not None
            is_count = node.grows if step.name == "tolist" else node.degree == 1
            reads_count = is_count and not node.from_weights and not is_of_row
        self.doubling.visit_query(position, step, reads_count, is_of_row)

    def _find_rows(self, step: Step, operands: dict[int, Node]) -> dict[int, int]:
        """Those of the step's results, if they each have one."""
        doubling = self.doubling
        picked = _list_picked_rows(self._log, step, self._rows)
        if picked and doubling.has_more_rows(step.reads[0]):
            for number in step.made:
                # The only row is a packed one, which a larger batch would lengthen.
                doubling.assume(number, grows=self._rows == 1)
            return dict(zip(step.made, picked, strict=False))
        rows = [each.row for each in operands.values() if each.from_batch]
        if not rows or None in rows:
            return {}
        if find_stem(step.name) in _JOINS and len(set(rows)) == len(operands):
            doubling.assume(step.made[0], grows=True)
            return {}
        row = rows[0] if len(set(rows)) == 1 else None
        return {} if row is None else dict.fromkeys((*step.made, *step.writes), row)

    def _identify(self, step: Step) -> int:
        def describe(leaf: Any) -> Any:
            if type(leaf) is Use:
                return (self.nodes[leaf.number].identity,)
            return repr(
                self.doubling.evaluate(leaf) if type(leaf) is Symbolic else leaf
            )

        return hash((step.name, *map(describe, list_leaves((step.args, step.kwargs)))))

    def _visit(self, position: int, step: Step) -> None:
        operands = {number: self.nodes[number] for number in step.list_data()}
        any_grows = any(self.nodes[number].grows for number in step.reads)
        self.doubling.visit_op(step, any_grows)
        rows = self._find_rows(step, operands)
        for index, number in enumerate((*step.made, *step.writes)):
            node = self._make_node(number)
            node.position, node.row = position, rows.get(number)
            node.grows |= not node.elements and any_grows
            node.from_batch = node.grows or any(x.from_batch for x in operands.values())
            node.from_weights = (
                step.is_random
                or step.kind is Kind.EAGER
                or any(x.from_weights for x in operands.values())
            )
            node.identity = 0 if node.from_weights else self._identify(step) + index
            if number in step.writes:
                earlier = self._log.steps[position - 1]
                is_kept = earlier.name == "clone" and earlier.reads == (number,)
                self.nodes[number].holder = (
                    earlier.made[0] if is_kept and earlier.made else None
                )
            self._classify(node, step, operands)
            self._finish(node, step, operands)
            self.nodes[number] = self.results[position] = node

    def _finish(self, node: Node, step: Step, operands: dict[int, Node]) -> None:
        if self._loops and node.row is not None and node.is_scalar:
            node.degree, node.count = 1, None
            node.splits = node.is_mixed = node.is_quotient = False
        takes_gradient = any(self._log.values[n].meta.requires_grad for n in step.reads)
        node.splits &= node.is_small and (step.modes.grad or not takes_gradient)
        node.operands = operands if node.is_small else {}

    def _classify(self, node: Node, step: Step, operands: dict[int, Node]) -> None:
        stem = find_stem(step.name) if step.function is not None else ""
        batch = [each for each in operands.values() if each.from_batch]
        if not batch and not node.grows:
            self._classify_numbers(node, step, stem)
            return
        shrinks = not node.grows and any(
            x.grows or (x.row is not None and node.is_scalar and not x.is_scalar)
            for x in batch
        )
        has_rows = any(each.row is not None for each in batch)
        if shrinks:
            self._classify_reduction(node, step, stem, batch)
        elif (
            not node.grows and len(operands) == 1 and stem in ("pow", "square", "sqrt")
        ):
            power = {"square": 2, "sqrt": 0.5}.get(stem) or step.args[-1]
            is_known = type(power) in (int, float) and not batch[0].splits
            node.degree = batch[0].degree and (
                batch[0].degree * power if is_known else None
            )
        elif stem in _PRODUCTS and not step.kwargs.get("rounding_mode"):
            self._classify_product(node, step, stem, operands)
        elif node.grows and stem in _JOINS | {"setitem"} and has_rows:
            node.degree = 0
        elif stem in GUARDS and not node.grows:
            data = {n: each for n, each in operands.items() if not each.is_condition}
            self._classify_linear(node, step, stem, data)
        elif stem in _LINEAR or (stem in FLOORS and not node.from_weights):
            self._classify_linear(node, step, stem, operands)
        elif not node.grows and any(each.degree != 0 for each in batch):
            node.degree = None

    def _classify_numbers(self, node: Node, step: Step, stem: str) -> None:
        """A step that reads no tensor of the batch, but may be given its sizes."""
        doubling, leaves = self.doubling, list_leaves(step.args)
        power = next(filter(None, map(doubling.find_power, leaves)), 0)
        if stem in _MAKERS and node.is_scalar:
            plain = (leaf for leaf in leaves if type(leaf) in (int, float))
            power = power or any(doubling.is_length(x, 1, step, False) for x in plain)
            node.degree = int(power)
        node.from_batch = bool(power)

    def _classify_reduction(
        self, node: Node, step: Step, stem: str, batch: list[Node]
    ) -> None:
        if is_loss_function(step):
            self._classify_loss(node, step)
        elif stem in _SUMS | _CONTRACTIONS:
            node.degree = 1 + sum(each.degree or 0 for each in batch)
            counts = [each.count for each in batch if each.degree == -1]
            node.count = counts[0] if counts and node.degree == 0 else None
        elif stem == "mean":
            node.degree, count = batch[0].degree, batch[0].count
            is_normalised = count and count.basis is Basis.TENSOR and count.number >= 0
            own = Count(Basis.ELEMENTS, node.position, step.reads[0])
            node.count = count if is_normalised else own
        elif stem in ("norm", "linalg_vector_norm"):
            order = step.kwargs.get("p", step.kwargs.get("ord", (*step.args, 2)[1]))
            if order in (1, 2, "fro", None):
                node.degree = 1 if order == 1 else 0.5

    def _classify_loss(self, node: Node, step: Step) -> None:
        given = bind_loss(step.function, step.args, step.kwargs)
        first, target = step.reads[0], given.get("target", step.args[0])
        if given["reduction"] == "sum":
            node.degree = 1
        elif given["reduction"] != "mean":
            return
        elif (
            step.name in _LIKELIHOODS
            and not self._log.values[target.number].meta.dtype.is_floating_point
        ):
            used = [x for x in (target, given["weight"]) if x is not None]
            if not any(self.nodes[x.number].from_weights for x in used):
                node.count = Count(Basis.TARGETS, node.position)
        elif step.name in _BY_ELEMENT or "cross_entropy" in step.name:
            node.count = Count(Basis.ELEMENTS, node.position, first)

    def _find_power(self, leaf: Any, sign: int, step: Step, of_sum: bool) -> int:
        """That of a number which multiplies, or with a negative `sign` divides."""
        if type(leaf) not in (int, float):
            return self.doubling.find_power(leaf)
        # A size turns a sum into a mean, or a mean into a sum.
        power = -sign if of_sum or sign < 0 else 1
        return power * self.doubling.is_length(leaf, power, step, of_sum)

    def _classify_product(
        self, node: Node, step: Step, stem: str, operands: dict[int, Node]
    ) -> None:
        factors = [*step.args, *(v for k, v in step.kwargs.items() if k == "other")]
        signs = [1, -1 if stem in _DIVISIONS else 1]
        if step.name in ("reciprocal", "__rdiv__", "__rtruediv__"):
            signs = [-1, 1]
        nodes = [operands[x.number] if type(x) is Use else None for x in factors]
        batch = [each for each in nodes if each is not None and each.from_batch]
        if any(each.degree is None for each in batch):
            node.degree = 0 if node.grows else None
            return
        of_sum = node.grows or any(each.degree == 1 for each in batch)
        degree: float = 0
        counts: list[Count] = []
        for place, (each, sign) in enumerate(zip(nodes, signs, strict=False)):
            if each is not None:
                degree += sign * (each.degree or 0) * each.from_batch
                is_count = each.degree == 1 and each.is_scalar and not each.from_weights
                count = Count(Basis.TENSOR, node.position, node=each)
                count.identity = each.identity
                if sign < 0 and is_count:
                    counts.append(count)
                elif sign < 0 and (mean := _find_mean_count(each)) is not None:
                    count.number = mean.number
                    counts = [count]
                elif each.count is not None and (sign > 0 or len(batch) > 1):
                    counts.append(each.count)
            elif power := self._find_power(factors[place], sign, step, of_sum):
                degree += sign * power
                if sign * power < 0:
                    count = Count(Basis.NUMBER, node.position, leaf=place, power=power)
                    count.identity = None if node.row is None else "rows"
                    counts.append(count)
                    # It is one turn of a loop over a single row.
                    if node.row is not None and node.is_scalar and degree < 0:
                        degree, counts = 0, [count]
                node.row = None
        node.degree, node.count = degree, counts[0] if len(counts) == 1 else None
        count_here = (
            node.count if node.count and node.count.position == node.position else None
        )
        node.is_quotient = (
            count_here is not None
            and count_here.node is not None
            and count_here.number < 0
            and degree == 0
            and node.is_scalar
            and signs == [1, -1]
        )
        parted = [each for each in batch if each.splits]
        is_mixed = any(each.is_mixed for each in parted)
        is_linear = (
            len(batch) == 1
            and bool(parted)
            and degree == parted[0].degree
            and signs[nodes.index(parted[0])] > 0
        )
        node.is_quotient &= not is_mixed
        node.splits, node.is_mixed = (
            node.is_quotient or is_linear,
            is_linear and is_mixed,
        )
        if not node.splits and is_mixed:
            node.degree, node.count = None, None
        elif not node.splits and any(each.degree == 0 for each in parted):
            node.count = None

    def _classify_linear(
        self, node: Node, step: Step, stem: str, operands: dict[int, Node]
    ) -> None:
        batch = [each for each in operands.values() if each.from_batch]
        if not batch:
            return
        first = batch[0]
        others = [
            x for x in operands.values() if not x.from_batch and stem in _COLLECTS
        ]
        # A constant without a gradient may be an accumulator's zero.
        degrees = {x.degree for x in batch} | {0 for x in others if x.from_weights}
        node.is_mixed = len(degrees) > 1 or any(each.is_mixed for each in batch)
        is_alike = not node.is_mixed and all(x.count == first.count for x in batch)
        # Weights that add up to 1 leave a constant as it is. So does a count's epsilon.
        if others or any(list_addends(step)):
            is_alike &= first.degree == 0 or not node.from_weights
        node.degree = 0 if node.is_mixed else first.degree
        node.count = first.count if is_alike else None
        # A later write may change what a view of a vector has now.
        node.splits = not is_alike or stem == "setitem" or any(x.splits for x in batch)


def _find_mean_count(node: Node) -> Count | None:
    """A divisor such as `mask.mean()` is a count over its number of elements."""
    count, is_given = node.count, node.is_scalar and not node.from_weights
    is_mean = (
        count and count.basis is Basis.ELEMENTS and count.position == node.position
    )
    return count if is_mean and is_given else None
