"""Weighs each term of a micro-batch's loss, so that all add up to one large batch's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from dsx.capture.calls import Calls
from dsx.capture.evaluation import compute
from dsx.capture.inference import Inference, outside_modes
from dsx.capture.log import Step, Symbolic, Use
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
from dsx.capture.tracked import Expression, evaluate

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


class Weighting:
    """For one micro-batch. `counts` has its own for each term that is weighted by one."""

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
            return self._measure_divisor(count.node)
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
                args, kwargs = step.fill(Use, values.read_size)
                self._floors[-1].insert(
                    0,
                    lambda x, s=step, a=args, k=kwargs: _call_again(
                        s, [x if type(y) is Use else y for y in a], k
                    ),
                )  # type: ignore[misc]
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


class StandInTerms:
    """Those of a call that a graph is to compute. The weights become its inputs, and
    get their values once all micro-batches have been counted."""

    def __init__(
        self, calls: Calls, request: Request, inference: Inference, working: Any
    ) -> None:
        self._calls, self._request = calls, request
        self._inference, self._working = inference, working
        self.get_step, self.read_size = calls.get_step, calls.read_size
        self.terms: Terms
        self.weighting: tuple[Weighting, list[Tensor]] | None = None

    def get_tensor(self, number: int) -> Tensor:
        return self._calls.values[number]

    def fetch(self, number: int, end: int) -> Tensor:
        return compute(self._calls, [number], end)[number]

    def count_elements(self, number: int) -> int:
        return int.__int__(
            self._calls.call(Tensor.numel, (self.get_tensor(number),), {})
        )

    def weigh(self, loss: Tensor) -> Tensor:
        """The tensor to differentiate in its place."""
        calls = self._calls
        if not calls.is_stand_in(loss):
            loss = loss.clone()
        number, end = calls.encoder.find(loss), calls.position
        with self._working():
            if calls.choose(lambda graph: graph.terms[:2] == (number, end)):
                assert calls.fit is not None
                self.terms = calls.fit.graph.terms
            else:
                calls.stop_following()
                self.terms = find_terms(
                    calls.log, number, self._request, calls.device, self._inference
                )
            if not self._request.is_weighted:
                return loss
            weighting = Weighting(self.terms, self)
            dtype = torch.promote_types(loss.dtype, torch.float32)
            count = 0 if weighting.is_plain else len(self.terms.items)
            weights = [
                torch.ones((), dtype=dtype, device=loss.device) for _ in range(count)
            ]
        self.weighting = weighting, weights
        return weighting.apply(weights) if weights else loss
