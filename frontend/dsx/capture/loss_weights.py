"""Weighs each term of a micro-batch's loss, so that all add up to one large batch's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from dsx.capture.calls import Calls
from dsx.capture.degrees import (
    FLOORS,
    GUARDS,
    Basis,
    Count,
    Node,
    bind_loss,
    list_addends,
)
from dsx.capture.evaluation import compute
from dsx.capture.inference import Inference, outside_modes
from dsx.capture.log import Step, Use
from dsx.capture.numbers import find_stem
from dsx.capture.request import Request
from dsx.capture.structure import map_leaves
from dsx.capture.terms import Term, Terms, find_terms
from dsx.capture.tracked import Expression, untrack
from dsx.errors import Error

# What a loss may do to a count before it divides. The total gets the former too.
_FLOORS = FLOORS | {"add"}
_TRANSPARENT = GUARDS | {"to", "float", "double", "clone"}

Counts = dict[str, Tensor | float]
Floor = Callable[[Tensor], Tensor]


class Totals(NamedTuple):
    """The counts over all micro-batches and ranks."""

    keys: list[str]
    values: Tensor

    def get(self, key: str) -> Tensor:
        return self.values[self.keys.index(key)]


class Values(Protocol):
    """The tensors of a call, by their numbers in its log."""

    def get_step(self, position: int) -> Step: ...
    def read_size(self, leaf: Expression) -> Any: ...
    def get_tensor(self, number: int) -> Tensor:
        """A scalar, to compute with."""

    def fetch(self, number: int, end: int) -> Tensor:
        """The elements that one from the inputs had before the step at `end`."""

    def count_elements(self, number: int) -> int: ...


def _call_again(step: Step, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Never in place."""
    stem = find_stem(step.name).replace("truediv", "div")
    if stem == "setitem":
        result = args[0].clone()
        result[args[1]] = args[2]
        return result
    return (getattr(Tensor, stem) if step.writes else step.function)(*args, **kwargs)


def _apply_floor(step: Step, given: Any, count: Tensor) -> Tensor:
    """`given` are the step's arguments, with a `Use` in the place of the count."""
    return _call_again(
        step, *map_leaves(lambda x: count if type(x) is Use else x, given)
    )


class Weighting:
    """For one micro-batch. `counts` has its own, by the keys of the terms."""

    def __init__(self, terms: Terms, values: Values) -> None:
        self.terms = terms
        self._values = values
        self.counts: Counts = {}
        # For each count, what the loss makes of it before it divides, as by a clamp.
        self._floors: dict[str, list[Floor]] = {}
        for term in terms.items:
            if term.doubt:
                raise Error(
                    f"{term.location.quote()}this term of the loss {term.doubt}"
                )
            if term.count and term.key not in self.counts:
                floors = self._floors[term.key] = []
                self.counts[term.key] = self._measure(term.count, floors)

    @property
    def is_plain(self) -> bool:
        """Whether one weight for the whole loss will do."""
        return not self.terms.root.is_split

    def _measure(self, count: Count, floors: list[Floor]) -> Tensor | float:
        values, step = self._values, self._values.get_step(count.position)
        if count.basis is Basis.ELEMENTS:
            return values.count_elements(count.number)
        if count.basis is Basis.TENSOR:
            assert count.node is not None
            elements = values.count_elements(count.number) if count.number >= 0 else 1
            return self._measure_divisor(count.node, floors) * elements
        args, kwargs = step.fill(Use, values.read_size)
        if count.basis is Basis.NUMBER:
            number = [*args, kwargs.get("other")][count.leaf]
            return number**count.power if number else 0
        given = bind_loss(step.function, args, kwargs)
        target = values.fetch(given["target"].number, count.position)
        weight = given["weight"] and values.fetch(
            given["weight"].number, count.position
        )
        with outside_modes(target.device.type):
            counted = target != given["ignore_index"]
            return (
                counted
                if weight is None
                else weight.detach()[target * counted] * counted
            ).sum()

    def _measure_divisor(self, node: Node, floors: list[Floor]) -> Tensor:
        values = self._values
        while True:
            step = values.get_step(node.position)
            stem, parts = find_stem(step.name), node.list_parts(step).items()
            counts = {n: each for n, each in parts if each.from_batch}
            if stem not in _FLOORS | _TRANSPARENT or len(counts) != 1:
                break
            (inner,) = counts.values()
            if inner.holder is None or not inner.is_scalar:
                break
            if stem in _FLOORS:
                others = {
                    n: values.fetch(n, node.position)
                    for n in step.reads
                    if n not in counts
                }
                given = step.fill(
                    ({n: Use(n) for n in counts} | others).get, values.read_size
                )
                floors.insert(0, functools.partial(_apply_floor, step, given))
            node = inner
        number = step.made[0] if step.made else step.writes[0]
        found = values.fetch(
            number if node.holder is None else node.holder,
            node.position + 1 if node.holder in (None, number) else self.terms.end,
        )
        with outside_modes(found.device.type):
            return found.detach().reshape(())

    def find_weights(self, totals: Totals, share: float) -> list[Tensor]:
        """For each term, given its `share` of the rows. That of a quotient is its
        divisor."""
        weights = []
        for term in self.terms.items:
            if term.count is None:
                weights.append(totals.values.new_full((), 1 if term.is_sum else share))
                continue
            own = totals.values.new_zeros(()) + self.counts[term.key]
            # A rehearsal may have taken another branch, by chance.
            total = totals.get(term.key) if term.key in totals.keys else own / share
            for floor in self._floors[term.key]:
                own, total = floor(own).reshape(()), floor(total).reshape(())
            weights.append(
                total.masked_fill(total == 0, 1)
                if term.is_quotient
                else (own / total).nan_to_num(0)
            )
        return weights

    def apply(self, weights: Sequence[Tensor]) -> Tensor:
        """The loss with each term weighted."""
        pairs = zip(self.terms.items, weights, strict=True)
        return self._build(self.terms.root, pairs, {})

    def _build(
        self,
        node: Node,
        weights: Iterator[tuple[Term, Tensor]],
        built: dict[Node, Tensor],
    ) -> Tensor:
        values = self._values
        if not node.is_split:
            assert node.holder is not None
            (term, weight), tensor = next(weights), values.get_tensor(node.holder)
            # The mean over no targets is NaN.
            return (
                tensor.masked_fill(weight == 0, 0) if term.count else tensor
            ) * weight
        step = values.get_step(node.position)
        parts = {} if node.is_quotient else node.list_parts(step)
        for part in parts.values():
            if part not in built:
                built[part] = self._build(part, weights, built)

        def get(number: int) -> Tensor:
            if number in parts:
                return built[parts[number]]
            holder = node.operands[number].holder if number in node.operands else number
            assert holder is not None
            return values.get_tensor(holder)

        if node.is_quotient:
            return get(step.args[0].number) / next(weights)[1]
        args, kwargs = step.fill(get, values.read_size)
        args = list(args)
        for place in list_addends(step):
            args[place - 1] = next(weights)[1] * args[place - 1]
        return _call_again(step, args, kwargs)


class _StandIns:
    """The `Values` of a call that a graph is to compute."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self.get_step, self.read_size = calls.get_step, calls.read_size

    def get_tensor(self, number: int) -> Tensor:
        return self._calls.values[number]

    def fetch(self, number: int, end: int) -> Tensor:
        return compute(self._calls, [number], end)[number]

    def count_elements(self, number: int) -> int:
        return untrack(self._calls.call(Tensor.numel, (self.get_tensor(number),), {}))


class Weighted(NamedTuple):
    """The loss of a call that a graph is to compute."""

    terms: Terms
    weighting: Weighting | None = None
    # Inputs of the graph, which get their values once all micro-batches are counted.
    weights: Sequence[Tensor] = ()


def weigh_stand_ins(
    loss: Tensor, calls: Calls, request: Request, inference: Inference, working: Any
) -> tuple[Tensor, Weighted]:
    """The first is the tensor to differentiate in the place of `loss`. Calls of PyTorch
    become steps, but for those in the context that `working` gives."""
    if not calls.is_stand_in(loss):
        loss = loss.clone()
    place = calls.follower.find(loss), calls.position
    with working():
        is_known = calls.choose(lambda graph: (graph.call.terms or ())[:2] == place)
        terms = calls.fit.graph.call.terms if calls.fit and is_known else None
        if terms is None:
            calls.stop_following()
            terms = find_terms(calls.log, place[0], request, calls.device, inference)
        if not request.is_weighted:
            return loss, Weighted(terms)
        weighting = Weighting(terms, _StandIns(calls))
        dtype = torch.promote_types(loss.dtype, torch.float32)
        count = 0 if weighting.is_plain else len(terms.items)
        weights = [
            torch.ones((), dtype=dtype, device=loss.device) for _ in range(count)
        ]
    return weighting.apply(weights) if weights else loss, Weighted(
        terms, weighting, weights
    )
