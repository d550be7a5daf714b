"""Answers a program's call-backs for the eager modules of one call.

Nothing here raises, since peers wait in the program's next collective. What goes
wrong is noted, the program runs on with zeros, and `status_sync` then tells all ranks.
"""

import time
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from dsx.capture import Graph
from dsx.capture.breaks.site import Outcome, Site
from dsx.capture.breaks.survey import OUTLINE_VARIES, SHAPES_VARY, WEIGHTS_CHANGE
from dsx.capture.flops import FlopCounter
from dsx.errors import Error
from dsx.native.memory import find_storage


class _Gate:
    """A gradient that came in another way would be lost with the stand-ins."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.is_open = True

    def __call__(self, gradient: Tensor) -> None:
        if not self.is_open:
            raise Error(
                f"a backward reached `{self._path}`, which runs eagerly, through a "
                "tensor that it left behind; have the module return that tensor"
            )


class _Saver:
    """Saves a view of a weight as its place in that weight."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = weights
        self._numbers = {find_storage(w): number for number, w in enumerate(weights)}

    def pack(self, tensor: Tensor) -> Any:
        number = self._numbers.get(find_storage(tensor))
        if number is None or tensor.dtype != self._weights[number].dtype:
            return tensor.detach(), tensor._version
        if tensor.is_conj() or tensor.is_neg():
            return tensor.detach(), tensor._version
        return number, (tensor.shape, tensor.stride(), tensor.storage_offset())

    def unpack(self, packed: Any) -> Tensor:
        saved, detail = packed
        if isinstance(saved, int):
            return self._weights[saved].detach().as_strided(*detail)
        if saved._version != detail:
            raise RuntimeError("a tensor that the backward needs was changed in place")
        return saved


class _Tape:
    """What one call of an eager module keeps for its backward: all but its weights.
    `inputs` are the operands of the op, and are valid only during the call."""

    def __init__(self, site: Site, inputs: Sequence[Tensor]) -> None:
        self._site = site
        parameters = site.slots.parameters
        self.weights: list[Tensor] = [
            torch.nn.Parameter(values.clone(), parameter.requires_grad)
            for values, parameter in zip(inputs, parameters, strict=False)
        ]
        site.slots.dress(self.weights)
        self._operands = [
            (x.clone() if x.is_inference() else x).requires_grad_(each.requires_grad)
            for x, each in zip(inputs[len(parameters) :], site.operands, strict=True)
        ]
        self._gate = _Gate(site.path)
        for leaf in (*self.weights, *self._operands):
            if leaf.requires_grad:
                leaf.register_hook(self._gate)
        self._edges: dict[int, tuple[GradientEdge, torch.device]] = {}

    def run_forward(self) -> Outcome:
        saver = _Saver(self.weights)
        with saved_tensors_hooks(saver.pack, saver.unpack):
            outcome = self._site.call(self.weights, self._operands)
        for number, tensor in enumerate(outcome.tensors):
            if tensor.requires_grad:
                with torch.enable_grad():
                    self._edges[number] = get_gradient_edge(tensor), tensor.device
        return outcome

    def put_aside(self) -> None:
        self._gate.is_open = False
        for weight in self.weights:
            weight.data = weight.new_empty(0)

    def run_backward(
        self, weights: Sequence[Tensor], cotangents: dict[int, Tensor], keeps: bool
    ) -> list[Tensor | None]:
        """The gradients of `Site.wanted`, from the cotangents of some outputs."""
        edges, gradients = [], []
        for number in sorted(cotangents.keys() & self._edges.keys()):
            edge, device = self._edges[number]
            edges.append(edge)
            gradients.append(cotangents[number].to(device, copy=True))
        for own, values in zip(self.weights, weights, strict=True):
            own.data = values.clone()
        self._gate.is_open = True
        leaves = [*self.weights, *self._operands]
        try:
            # A checkpoint inside the module runs its Python again.
            with self._site.slots.filled(self.weights):
                if edges:
                    torch.autograd.backward(edges, gradients, retain_graph=keeps)
            return [leaves[index].grad for index in self._site.wanted]
        finally:
            for leaf in leaves:
                leaf.grad = None
            self.put_aside()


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
        self._tapes: dict[int, _Tape] = {}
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
            tape = _Tape(site, inputs)
            before = summarize_bits(tape.weights)
            with FlopCounter() if site.flops is None else nullcontext() as counter:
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
        flops = counter.flops if counter else site.flops or 0
        site.note_cost(time.perf_counter() - start, flops)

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
