"""Weighs each term of a micro-batch's loss, so that all add up to one large batch's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from dsx.capture.calls import Calls
from dsx.capture.evaluation import compute
from dsx.capture.inference import Inference, outside_modes
from dsx.capture.log import Step, Symbolic
from dsx.capture.numbers import find_stem
from dsx.capture.request import Request
from dsx.capture.terms import (
    Basis,
    Count,
    Node,
    Term,
    Terms,
    bind_loss,
    find_terms,
    is_split,
    list_addends,
    list_parts,
)
from dsx.capture.tracked import Expression, evaluate, untrack

_TRANSPARENT = ("clamp", "clip", "clamp_min", "add", "to", "float", "double", "clone")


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
    stem = find_stem(step.name).replace("truediv", "div")
    return (getattr(Tensor, stem) if step.writes else step.function)(*args, **kwargs)


def _apply_floor(
    step: Step, size: Callable[[Expression], Any], count: Tensor
) -> Tensor:
    return _call_again(step, *step.fill(lambda _: count, size))


class Weighting:
    """For one micro-batch. `counts` has its own for each term that is weighted by
    one."""

    def __init__(self, terms: Terms, values: Values) -> None:
        self.terms = terms
        self._values = values
        # For each count, what the loss makes of it before it divides, as by a clamp.
        self._floors: list[list[Callable[[Tensor], Tensor]]] = []
        self.counts = [self._measure(term.count) for term in terms.items if term.count]

    @property
    def is_plain(self) -> bool:
        """Whether one weight for the whole loss will do."""
        return not is_split(self.terms.root)

    def _measure(self, count: Count) -> Tensor | float:
        values, step = self._values, self._values.get_step(count.position)
        self._floors.append([])
        if count.basis is Basis.ELEMENTS:
            return values.count_elements(count.number)
        if count.basis is Basis.NUMBER:
            leaf = [*step.args, step.kwargs.get("other")][count.leaf]
            number = (
                evaluate(leaf.expression, values.read_size)
                if type(leaf) is Symbolic
                else leaf
            )
            return number**count.power if number else 0
        if count.basis is Basis.TENSOR:
            assert count.node is not None
            elements = values.count_elements(count.number) if count.number >= 0 else 1
            return self._measure_divisor(count.node) * elements
        given = bind_loss(step.function, step.args, step.kwargs)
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

    def _measure_divisor(self, node: Node) -> Tensor:
        values = self._values
        while True:
            step = values.get_step(node.position)
            if (
                find_stem(step.name) not in _TRANSPARENT
                or len(step.reads) != 1
                or not node.operands
            ):
                break
            (inner,) = node.operands.values()
            if inner.holder is None:
                break
            # The count is a float of ours by then, and stays one.
            if find_stem(step.name) in _TRANSPARENT[:4]:
                floor = functools.partial(_apply_floor, step, values.read_size)
                self._floors[-1].insert(0, floor)
            node = inner
        number = step.made[0] if step.made else step.writes[0]
        found = values.fetch(
            number if node.holder is None else node.holder,
            node.position + 1 if node.holder in (None, number) else self.terms.end,
        )
        with outside_modes(found.device.type):
            return found.detach().reshape(())

    def find_weights(self, totals: Tensor, share: float) -> list[Tensor]:
        """For each term, given the `totals` of the counts and the `share` of rows. That
        of a quotient is its divisor."""
        weights, place = [], 0
        for term in self.terms.items:
            # A term that only some micro-batches have was not counted on all.
            if term.count is None or place >= len(totals):
                weights.append(totals.new_full((), 1 if term.is_sum else share))
                continue
            own, total = totals.new_zeros(()) + self.counts[place], totals[place]
            for floor in self._floors[place]:
                own, total = floor(own), floor(total)
            weights.append(
                total.masked_fill(total == 0, 1)
                if term.is_quotient
                else (own / total).nan_to_num(0)
            )
            place += 1
        return weights

    def apply(self, weights: Sequence[Tensor]) -> Tensor:
        """The loss with each term weighted."""
        return self._build(self.terms.root, zip(self.terms.items, weights, strict=True))

    def _build(self, node: Node, weights: Iterator[tuple[Term, Tensor]]) -> Tensor:
        values = self._values
        if not is_split(node):
            assert node.holder is not None
            (term, weight), tensor = next(weights), values.get_tensor(node.holder)
            # The mean over no targets is NaN.
            return (
                tensor.masked_fill(weight == 0, 0) if term.count else tensor
            ) * weight
        step = values.get_step(node.position)
        parts = {} if node.is_quotient else list_parts(node, step)
        built = {number: self._build(part, weights) for number, part in parts.items()}

        def get(number: int) -> Tensor:
            holder = node.operands[number].holder if number in node.operands else number
            return built[number] if number in built else values.get_tensor(holder)  # type: ignore[arg-type]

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
