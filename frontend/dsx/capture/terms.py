"""Finds the terms of a loss in a log, and how each depends on the size of the batch.

The batch is doubled, in shapes only. A value's degree is the power of 2 by which that
would multiply it: 1 for a sum over rows or tokens, and 0 for a mean. A term of degree 1
adds up over micro-batches. One of degree 0 that divides by a count is weighted by that.
"""

from __future__ import annotations

import enum
import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from dsx.capture.inference import Inference
from dsx.capture.lengths import Origin, find_origin
from dsx.capture.locations import Location
from dsx.capture.log import Kind, Log, Meta, Source, Step, Symbolic, Use
from dsx.capture.numbers import find_stem
from dsx.capture.request import COUNT, Request
from dsx.capture.structure import list_leaves
from dsx.capture.tracked import Expression, evaluate

_COPIES = {
    *("to", "float", "double", "half", "bfloat16", "long", "int", "type", "type_as"),
    *("clone", "contiguous", "detach", "data", "cpu", "cuda", "neg", "getitem"),
    *("view", "reshape", "squeeze", "unsqueeze", "flatten", "t", "transpose"),
}
ADDS = {"add", "sub", "rsub"}
_JOINS = {"stack", "cat", "concat"}
_DIVISIONS = {"div", "truediv", "true_divide", "divide"}
_SUMS = {"sum", "nansum", "count_nonzero"}
_CONTRACTIONS = {
    "matmul",
    "mm",
    "mv",
    "dot",
    "inner",
    "einsum",
    "tensordot",
    "bincount",
}
_FLOORS = {"clamp", "clip", "clamp_min", "maximum"}
_LIKELIHOODS = ("cross_entropy", "nll_loss")
_BY_ELEMENT = (
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "kl_div",
    "poisson_nll_loss",
)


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


@dataclass(eq=False)
class Node:
    """A tensor, from one step that changes it to the next."""

    # The tensor that has these values at the end, if any has.
    holder: int | None
    position: int = -1
    from_batch: bool = False
    from_weights: bool = False
    grows: bool = False
    is_scalar: bool = False
    # None if doubling does not multiply it by anything.
    degree: float | None = 0
    count: Count | None = None
    # Whether it is a linear function of parts that need different weights, or of a
    # quotient whose divisor is to be replaced.
    splits: bool = False
    is_quotient: bool = False
    operands: dict[int, Node] = field(default_factory=dict)

    def is_readable(self) -> bool:
        """Whether it can be computed again from its parts."""
        return all(
            (node.splits and node.is_readable())
            or (node.is_scalar and node.holder is not None)
            for node in self.operands.values()
        )


@dataclass
class Term:
    """Without a count, one that is no sum is weighted by rows."""

    location: Location
    is_sum: bool = False
    count: Count | None = None
    # Whether it takes the count over all micro-batches in the place of its own.
    is_quotient: bool = False

    def describe(self) -> str:
        by = f"weighted by {self.count.basis.value if self.count else 'rows'}"
        return "a sum, not weighted" if self.is_sum else by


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


class Analysis:
    """Without `inference`, it takes whatever has rows to keep them."""

    def __init__(
        self, log: Log, request: Request, device: str, inference: Inference | None
    ) -> None:
        self._log, self._device, self._inference = log, device, inference
        self._doubled: dict[int, Meta] = {}
        self._sizes: dict[int, tuple[Any, ...]] = {}
        # The sizes that were asked for and grow, and the others that became plain.
        self._lengths: set[float] = set()
        self._constants: set[float] = set()
        rows, self._passed = request.rows, request.list_numbers()
        self.nodes: dict[int, Node] = {}
        for number, value in enumerate(log.values):
            if value.source is Source.COMPUTED:
                continue
            meta, shape = value.first_meta, value.first_meta.shape
            node = self.nodes[number] = Node(number, is_scalar=math.prod(shape) == 1)
            node.from_weights = value.source is Source.PARAMETER or (
                value.source is Source.HELD and meta.requires_grad
            )
            node.from_batch = (
                value.source is Source.ARGUMENT and bool(shape) and value.name != COUNT
            )
            node.grows = node.from_batch and rows > 0 and shape[0] % rows == 0
            self._doubled[number] = _double(meta) if node.grows else meta
        for position, step in enumerate(log.steps):
            self._visit(position, step)

    def _read_size(self, leaf: Expression) -> Any:
        return self._sizes[leaf[1]][leaf[2] if leaf[0] == "size" else 0]

    def _infer(self, step: Step) -> Any:
        """The step's result for the doubled batch, with a `Meta` for each tensor."""
        if self._inference is None or step.kind is Kind.EAGER or step.function is None:
            return None
        metas = [self._doubled[number] for number in step.reads]
        try:
            inferred = self._inference.infer(step, metas, self._read_size, self._device)
        except Exception:  # It has a size that did not double, or reads values.
            return None
        leaves = list_leaves(inferred.result)
        return [inferred.metas[x.number] if type(x) is Use else x for x in leaves]

    def _visit(self, position: int, step: Step) -> None:
        operands = {number: self.nodes[number] for number in step.list_data()}
        if step.kind is Kind.SIZE:
            self._visit_query(position, step)
        if step.kind not in (Kind.OP, Kind.EAGER):
            return
        outline = list_leaves(step.result)
        found = self._infer(step) if step.made else None
        pairs = (
            zip(outline, found, strict=True)
            if found and len(found) == len(outline)
            else ()
        )
        metas = {own.number: meta for own, meta in pairs if type(own) is Use}
        any_grows = any(self.nodes[number].grows for number in step.reads)
        for number in step.made:
            meta = self._log.values[number].first_meta
            self._doubled[number] = metas.get(number) or (
                _double(meta) if any_grows and meta.shape else meta
            )
        for number in (*step.made, *step.writes):
            shape = self._log.values[number].first_meta.shape
            node = Node(number, position, is_scalar=math.prod(shape) == 1)
            node.grows = math.prod(self._doubled[number].shape) > math.prod(shape) or (
                0 in shape and any_grows
            )
            node.from_batch = node.grows or any(x.from_batch for x in operands.values())
            node.from_weights = (
                step.is_random
                or step.kind is Kind.EAGER
                or any(x.from_weights for x in operands.values())
            )
            self._classify(node, step, operands)
            if number in step.writes:
                earlier = self._log.steps[position - 1]
                is_kept = earlier.name == "clone" and earlier.reads == (number,)
                self.nodes[number].holder = (
                    earlier.made[0] if is_kept and earlier.made else None
                )
            self.nodes[number] = node

    def _visit_query(self, position: int, step: Step) -> None:
        own = self._log.sizes[position]
        found: Any = own
        if not step.reads:
            if not self._find_power(step.args[0]):
                self._constants.add(self._evaluate(step.args[0]))
        elif step.name in ("item", "__int__", "__float__"):
            node = self.nodes[step.reads[0]]
            found = (own[0] * (2 if node.degree == 1 and not node.from_weights else 1),)
        elif (found := self._infer(step)) is None:
            has_rows = step.name != "size" or step.args[1:] in ((), (0,))
            grows = has_rows and self.nodes[step.reads[0]].grows
            found = [
                2 * size if grows and not dim else size for dim, size in enumerate(own)
            ]
        self._sizes[position] = tuple(found)
        self._lengths.update(
            a for a, b in zip(own, found, strict=False) if a != b and a
        )

    def _evaluate(self, leaf: Any) -> Any:
        return evaluate(getattr(leaf, "expression", leaf), self._log.read_size)

    def _find_power(self, leaf: Any) -> int:
        """The sign of the degree of a number."""
        if type(leaf) is not Symbolic:
            return 0
        own, doubled = (
            abs(self._evaluate(leaf)),
            abs(evaluate(leaf.expression, self._read_size)),
        )
        return (doubled > own) - (doubled < own)

    def _is_length(self, number: float, sign: int, step: Step, of_sum: bool) -> bool:
        """Whether a plain factor, or with a negative `sign` a divisor, divides by a
        size that grows. Only its value and its line can tell."""
        ratios = [number**-sign / size for size in self._lengths]
        is_multiple = any(math.isclose(ratio, round(ratio) or 1) for ratio in ratios)
        is_equal = any(math.isclose(ratio, 1) for ratio in ratios)
        if not (is_equal or (is_multiple and of_sum)) or number in self._passed:
            return False
        origin = find_origin(step.location.file, step.location.line, number)
        if origin is Origin.SIZE:
            return is_equal or number not in self._constants
        return origin is Origin.UNKNOWN and is_equal

    def _classify(self, node: Node, step: Step, operands: dict[int, Node]) -> None:
        stem = find_stem(step.name) if step.function is not None else ""
        batch = [each for each in operands.values() if each.from_batch]
        shrinks = not node.grows and any(each.grows for each in batch)
        if not batch and not node.grows:
            node.from_batch = any(map(self._find_power, list_leaves(step.args)))
            return
        if is_loss_function(step) and shrinks:
            self._classify_loss(node, step)
        elif shrinks and stem in _SUMS | _CONTRACTIONS:
            node.degree = 1 + sum(each.degree or 0 for each in batch)
            counts = [each.count for each in batch if each.degree == -1]
            node.count = counts[0] if counts and node.degree == 0 else None
        elif shrinks and stem == "mean":
            node.degree = batch[0].degree
            node.count = Count(Basis.ELEMENTS, node.position, step.reads[0])
        elif shrinks:
            order = step.kwargs.get("p", step.kwargs.get("ord", (*step.args, 2)[1]))
            if stem in ("norm", "linalg_vector_norm") and order in (1, 2, "fro", None):
                node.degree = 1 if order == 1 else 0.5
        elif (
            not node.grows and len(operands) == 1 and stem in ("pow", "square", "sqrt")
        ):
            power = {"square": 2, "sqrt": 0.5}.get(stem) or step.args[-1]
            is_known = type(power) in (int, float) and not batch[0].splits
            node.degree = batch[0].degree and (
                batch[0].degree * power if is_known else None
            )
        elif stem in _DIVISIONS | {
            "mul",
            "multiply",
            "reciprocal",
        } and not step.kwargs.get("rounding_mode"):
            self._classify_product(node, step, stem, operands)
        elif stem in _COPIES | ADDS | _JOINS | _SUMS | {"mean"} or (
            stem in _FLOORS and not node.from_weights
        ):
            self._classify_linear(node, step, stem, operands)
        elif not node.grows and any(each.degree != 0 for each in batch):
            node.degree = None
        is_small = not node.grows and (node.is_scalar or stem in _JOINS | _COPIES)
        node.splits &= is_small and (
            step.modes.grad
            or not any(self._log.values[n].meta.requires_grad for n in step.reads)
        )
        node.operands = operands if is_small else {}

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
        degree: float = 0
        counts: list[Count] = []
        for leaf, each, sign in zip(factors, nodes, signs, strict=False):
            if each is not None:
                degree += sign * (each.degree or 0) * each.from_batch
                is_count = each.degree == 1 and each.is_scalar and not each.from_weights
                if sign < 0 and is_count:
                    counts.append(Count(Basis.TENSOR, node.position, node=each))
                elif sign < 0 and (mean := _find_mean_count(each)) is not None:
                    counts = [
                        Count(Basis.TENSOR, node.position, mean.number, node=each)
                    ]
                elif each.count is not None and (sign > 0 or len(batch) > 1):
                    counts.append(each.count)
                continue
            power = self._find_power(leaf)
            of_sum = any(x.degree == 1 for x in batch)
            if (
                not power
                and leaf
                and type(leaf) in (int, float)
                and self._is_length(leaf, sign, step, of_sum)
            ):
                power = -sign
            degree += sign * power
            if sign * power < 0:
                counts.append(
                    Count(
                        Basis.NUMBER,
                        node.position,
                        leaf=factors.index(leaf),
                        power=power,
                    )
                )
        node.degree, node.count = degree, counts[0] if len(counts) == 1 else None
        is_quotient = (
            node.count is not None
            and node.count.node is not None
            and node.count.number < 0
            and node.count.position == node.position
        )
        node.is_quotient = (
            is_quotient and degree == 0 and node.is_scalar and signs == [1, -1]
        )
        parted = [each for each in batch if each.splits]
        is_linear = (
            len(batch) == 1
            and parted
            and degree == parted[0].degree
            and signs[nodes.index(parted[0])] > 0
        )
        node.splits = node.is_quotient or bool(is_linear)
        if parted and not node.splits:
            node.degree, node.count = None, None

    def _classify_linear(
        self, node: Node, step: Step, stem: str, operands: dict[int, Node]
    ) -> None:
        batch = [each for each in operands.values() if each.from_batch]
        if not batch:
            return
        first = batch[0]
        is_alike = all(
            (each.degree, each.count) == (first.degree, first.count) for each in batch
        )
        has_constant = stem in ADDS | _JOINS and (
            len(batch) < len(operands) or any(list_addends(step))
        )
        # Weights that add up to 1 leave a constant as it is. So does a count's epsilon.
        is_alike &= not has_constant or first.degree == 0 or not node.from_weights
        if is_alike:
            node.degree, node.count = first.degree, first.count
        node.splits = not is_alike or any(each.splits for each in batch)


def list_addends(step: Step) -> Iterator[int]:
    """The places, counted from 1, of the Python numbers that an addition adds."""
    for place, leaf in enumerate(step.args[:2], 1):
        if find_stem(step.name) in ADDS and type(leaf) is not Use and leaf != 0:
            yield place


def _find_mean_count(node: Node) -> Count | None:
    """A divisor such as `mask.mean()` is a count over its number of elements."""
    count, is_given = node.count, node.is_scalar and not node.from_weights
    is_mean = (
        count and count.basis is Basis.ELEMENTS and count.position == node.position
    )
    return count if is_mean and is_given else None


def _double(meta: Meta) -> Meta:
    return meta.with_shape((2 * meta.shape[0], *meta.shape[1:]))


def list_parts(node: Node, step: Step) -> dict[int, Node]:
    """The operands of a node that splits, which are weighted each by itself."""
    is_sum = find_stem(step.name) in ADDS | _JOINS
    return {n: each for n, each in node.operands.items() if is_sum or each.from_batch}


def is_split(node: Node) -> bool:
    return node.splits and node.is_readable()


def _list_terms(node: Node, step_at: Callable[[int], Step]) -> Iterator[Term]:
    step = step_at(node.position) if node.position >= 0 else None
    location = step.location if step else Location("", "", 0)
    if step is not None and is_split(node) and not node.is_quotient:
        for part in list_parts(node, step).values():
            yield from _list_terms(part, step_at)
        yield from (Term(location) for _ in list_addends(step))
        return
    is_known = node.from_batch and (
        node.is_quotient or not node.splits or node.count is not None
    )
    count = node.count if is_known and node.degree == 0 else None
    place = step_at(count.position).location if count else location
    yield Term(
        place, is_known and node.degree == 1, count, node.is_quotient and is_split(node)
    )


class Terms(NamedTuple):
    """Those of the tensor `loss`, once the log had `end` steps."""

    loss: int
    end: int
    root: Node
    items: list[Term]


def find_terms(
    log: Log, loss: int, request: Request, device: str, inference: Inference
) -> Terms:
    root = Analysis(log, request, device, None).nodes[loss]
    # The usual loss needs no shapes to be told.
    if (
        root.splits
        or root.degree != 0
        or root.count is None
        or root.count.basis is not Basis.TARGETS
    ):
        root = Analysis(log, request, device, inference).nodes[loss]
    return Terms(
        loss, len(log.steps), root, list(_list_terms(root, log.steps.__getitem__))
    )
