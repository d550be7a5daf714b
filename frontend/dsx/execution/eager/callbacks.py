"""Answers a program's call-backs for the eager modules of one call.

Nothing here raises, since peers wait in the program's next collective. What goes
wrong is noted, the program runs on with zeros, and `settling` then tells all ranks.
"""

import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dsx.capture import Graph
from dsx.capture.breaks.site import Outcome, Site
from dsx.capture.breaks.survey import OUTLINE_VARIES, SHAPES_VARY, WEIGHTS_CHANGE
from dsx.execution.eager.tape import Tape


class Misfit(NamedTuple):
    """A module did not do what its probes had. With `may_be_sizes`, the graph may
    only have guessed wrongly how that depends on the arguments' sizes."""

    path: str
    why: str
    may_be_sizes: bool = False


def summarize_bits(weights: Sequence[Tensor]) -> Tensor:
    """A sum of each one's bits, since versions miss an edit through `.data`."""
    kinds = {1: torch.int8, 2: torch.int16}
    bits = (
        w.detach().reshape(-1).view(kinds.get(w.itemsize, torch.int32)) for w in weights
    )
    sums = [each.sum(dtype=each.dtype).long() for each in bits]
    return torch.stack(sums) if sums else torch.zeros(0)


def _find_misfit(
    site: Site, outcome: Outcome, rooms: Sequence[Tensor]
) -> Misfit | None:
    if outcome.outline != site.outline:
        return Misfit(site.path, OUTLINE_VARIES, not site.is_static)
    results = zip(outcome.tensors, rooms, site.differentiable, strict=True)
    for tensor, room, differentiable in results:
        if tensor.layout != torch.strided or tensor.dtype != room.dtype:
            return Misfit(site.path, "returns types that depend on values")
        if tensor.shape != room.shape:
            return Misfit(site.path, SHAPES_VARY, not site.is_static)
        if tensor.requires_grad and site.modes.grad and not differentiable:
            return Misfit(site.path, "only at times returns a gradient")
    return None


class EagerRun:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.misfit: Misfit | None = None
        self.failure: Exception | None = None
        # Whether another backward may follow the next.
        self.keeps_graph = False
        self._tapes: dict[int, Tape] = {}
        # See `Reach`.
        self._dry = 0

    def start_backward(self, arrived: Collection[int], keeps_graph: bool) -> None:
        self._dry, self.keeps_graph = self.graph.reach.find_dry(arrived), keeps_graph

    def list_unreached(self) -> set[str]:
        """The parameters that this rank knows the backward not to have reached."""
        return self.graph.reach.list_unreached(self._dry)

    def call_back(
        self, kind: str, index: int, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        is_done = False
        if self.misfit is None and self.failure is None:
            run = self._run_forward if kind == "FORWARD" else self._run_backward
            try:
                run(index, inputs, outputs)
                is_done = self.misfit is None
            except Exception as error:
                self._note_failure(index, error)
        if not is_done:
            for output in outputs:
                output.zero_()

    def fail(self, error: Exception) -> None:
        self.failure = error

    def raise_failure(self) -> None:
        failure, self.failure = self.failure, None
        if failure is not None:
            raise failure

    def _note_failure(self, index: int, error: Exception) -> None:
        if "saved tensor hooks" in str(error):
            self.misfit = Misfit(self.graph.sites[index].path, "uses torch.func")
        else:
            self.failure = error

    def _run_forward(
        self, index: int, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        site, (ticket, *rooms) = self.graph.sites[index], outputs
        start = time.perf_counter()
        with torch.inference_mode(False), torch.no_grad():
            tape = Tape(site, inputs)
            before = summarize_bits(tape.weights)
            outcome = tape.run_forward()
        self.misfit = _find_misfit(site, outcome, rooms)
        if not before.equal(summarize_bits(tape.weights)):
            self.misfit = Misfit(site.path, WEIGHTS_CHANGE)
        if self.misfit is not None:
            return
        ticket.zero_()
        for room, tensor in zip(rooms, outcome.tensors, strict=True):
            room.copy_(tensor.detach())
        tape.put_aside()
        if site.arriving:
            self._tapes[index] = tape
        site.seconds = time.perf_counter() - start

    def _run_backward(
        self, index: int, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        site, reach = self.graph.sites[index], self.graph.reach
        tape = self._tapes[index] if self.keeps_graph else self._tapes.pop(index)
        first = 1 + len(tape.weights)
        arriving = zip(
            site.arriving, inputs[first:], reach.arriving[index], strict=True
        )
        cotangents = {
            number: cotangent
            for number, cotangent, sources in arriving
            if sources & ~self._dry or not sources
        }
        gradients = tape.run_backward(inputs[1:first], cotangents, self.keeps_graph)
        for room, gradient, bit in zip(
            outputs, gradients, reach.leaving[index], strict=True
        ):
            if gradient is None:
                room.zero_()
                self._dry |= bit
            else:
                room.copy_(gradient.to_dense())
