"""Keeps a pipeline full although the model's own forward runs eagerly.

The Python of each micro-batch must run whole, and in turn. So for a wave of them, it is
first rehearsed as far as the child that has the layers. Those calls go through the
stages together. Then the Python runs for real, and is given their results if its
arguments are the same, bit for bit. Their backwards wait for the end of the wave.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dsx.capture import EagerResult, Request
from dsx.capture.breaks.policy import Break
from dsx.capture.loss_weights import Counts
from dsx.capture.modes import without_listeners
from dsx.capture.monkeypatch import assigned
from dsx.capture.signals import Stop
from dsx.capture.watch import Opaque
from dsx.distributed.negotiation import Proposal, Wish
from dsx.execution.autograd_node import is_compiled_call, list_edges
from dsx.execution.compiled_graph import CompiledGraph
from dsx.execution.invocation import Invocation
from dsx.execution.pipeline import MicroBatch, pass_gradients_on
from dsx.execution.prepared import Prepared
from dsx.model.engine import Engine
from dsx.model.micro_batches import rehearse_counts

# The micro-batches of a wave, for each rank of the pipeline. The bubble is then under a
# third of the time, and the saved activations twice those of 1F1B's first stage.
_DEPTH = 2
# The steps until the next try, after a rehearsal has shown that they cannot be had.
_REST = 100
_CAUSE = Break("another micro-batch of the step cannot be captured", is_lasting=False)


class _Reached(BaseException):
    def __init__(self, invocation: Invocation, inputs: list[Tensor]) -> None:
        super().__init__()
        self.invocation, self.inputs = invocation, inputs


@dataclasses.dataclass
class _Ahead:
    """A call whose forward has run."""

    batch: MicroBatch
    inputs: list[Tensor]
    outputs: list[Tensor]
    # Those of the real call, which take gradients.
    sources: Sequence[Tensor] = ()
    cotangents: dict[int, Tensor] = dataclasses.field(default_factory=dict)

    def fits(self, prepared: Prepared) -> bool:
        own, other = self.batch.invocation, prepared.invocation
        return (own.graph, own.symbols) == (other.graph, other.symbols) and all(
            map(torch.equal, self.inputs, prepared.call.inputs)
        )


class _Postponed(torch.autograd.Function):
    """Keeps the cotangents of the outputs for the end of the wave."""

    @staticmethod
    def forward(ctx: Any, ahead: _Ahead, anchor: Tensor) -> tuple[Tensor, ...]:
        # The backward may read the program's own, and the parent edit these.
        outputs = [each.clone() for each in ahead.outputs]
        flags = ahead.batch.invocation.graph.captured.differentiable
        ctx.mark_non_differentiable(
            *(x for x, can in zip(outputs, flags, strict=True) if not can)
        )
        ctx.set_materialize_grads(False)
        ctx.cotangents = ahead.cotangents
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[None, None]:
        ctx.cotangents.update((n, x) for n, x in enumerate(cotangents) if x is not None)
        return None, None


def _list_nodes(tensors: Sequence[Tensor]) -> set[Any]:
    edges = list_edges((tensor.grad_fn, 0) for tensor in tensors)
    return {node for node, _ in edges if node and not hasattr(node, "variable")}


def _is_linear(node: Any) -> bool:
    """Whether two gradients in turn are sure to give what their sum would."""
    if is_compiled_call(node):
        steps = node.invocation.graph.captured.call.log.steps
        # Hooks, custom functions and eager modules have that.
        return all(step.extra is None for step in steps)
    function = getattr(node, "_forward_cls", None)
    return function is None or function.__module__.startswith("dsx.")


def _weigh(graph: CompiledGraph) -> int:
    """Its parameters, if it is worth a wave and can be run ahead of its turn."""
    captured = graph.captured
    has_effects = graph.written_inputs or captured.sites or captured.call.replaced
    ranks = {f.pipeline_rank for f in graph.program.forwards if f.bindings}
    if has_effects or len(ranks) < 2:
        return 0
    return sum(each.numel() for each in captured.call.parameters.values())


class Waves:
    """For one step. Unless it `is_on`, it only finds the child to pipeline."""

    def __init__(self, engine: Engine, requests: Sequence[Request]) -> None:
        self._engine, self._ranks, self._requests = engine, engine.ranks, requests
        self._length = _DEPTH * engine.ranks.pipeline_count
        self.is_on = False
        # Those of all micro-batches, if a rehearsal has given them.
        self.counts: list[Counts] | None = None
        # By the number of the micro-batch.
        self._ahead: dict[int, _Ahead] = {}
        self._waves: set[int] = set()
        # The micro-batch whose Python is running, until it has called the child.
        self._current: int | None = None
        self._is_looking = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around the step."""
        engine, plan = self._engine, self._engine.waves
        plan.pipelined = 0
        pipeliner = self._run_program if self._ranks.pipeline_count > 1 else None
        with assigned(engine.parents, "pipeliner", pipeliner):
            plan.rest = max(plan.rest - 1, 0)
            if plan.child and not (plan.rest or engine.options.memory_budget):
                self._start()
            yield

    def _start(self) -> None:
        engine, plan = self._engine, self._engine.waves
        is_eager = any(map(engine.entries.root.cache.tracer.is_eager, self._requests))
        own = torch.tensor([is_eager, len(self._requests)], device="cpu")
        eager, counts = self._ranks.gather(own, "the waves").T.tolist()
        if not any(eager) or min(counts) < max(2, *counts):
            return
        self.is_on = True
        self.counts = rehearse_counts(engine, self._requests, self.run)
        self.is_on = self.counts is not None
        if len(self._requests) > self._length or not self.is_on:
            self._drop()
        if not self.is_on:
            plan.rest = _REST

    def _drop(self) -> None:
        self._ahead.clear()
        self._waves.clear()

    def run(self, number: int) -> EagerResult:
        """The Python of a micro-batch."""
        engine, wave = self._engine, number // self._length
        if wave not in self._waves:
            if engine.parents.is_rehearsing:
                self._drop()
            self._waves.add(wave)
            self._run_ahead(range(number, number + self._length))
        with assigned(self, "_current", number):
            result = engine.parents.run(
                engine.entries.root, self._requests[number], _CAUSE
            )
        assert result.observer is not None
        # A hook, or a backward within the forward, would miss what is postponed.
        if engine.parents.is_rehearsing and (
            result.observer.uses_autograd
            or not all(map(_is_linear, self.list_shared(number, result.output)))
        ):
            raise Stop
        return result

    def _run_ahead(self, numbers: range) -> None:
        engine, requests = self._engine, self._requests[numbers.start : numbers.stop]
        calls = []
        with (
            contextlib.suppress(Exception, Opaque, Stop),
            engine.parents.rehearsing(engine.model, list(requests)),
            assigned(self, "_is_looking", True),
        ):
            for request in requests:
                try:
                    engine.parents.run(engine.entries.root, request, _CAUSE)
                    break
                except _Reached as call:
                    calls.append((call.invocation, call.inputs))
        signature = hash((numbers.start, *(x.sign(x.graph.program) for x, _ in calls)))
        proposal = Proposal(Wish.CALL, "starts a wave of micro-batches", signature)
        if self._ranks.propose(proposal) is None or not calls:
            return
        assert engine.pipeline is not None
        invocations, inputs = zip(*calls, strict=True)
        with torch.no_grad(), without_listeners():
            batches = engine.pipeline.run_forwards(invocations, inputs)
            for number, batch, given in zip(numbers, batches, inputs, strict=False):
                batch.invocation.gather_at_once()
                outputs = batch.invocation.list_outputs(batch.tensors)
                self._ahead[number] = _Ahead(batch, given, outputs)

    def _run_program(self, prepared: Prepared) -> Any:
        """Of any child, which all ranks are about to run."""
        plan, graph = self._engine.waves, prepared.invocation.graph
        if graph.seat.number and (weight := _weigh(graph)) > plan.weight:
            plan.child, plan.weight = graph.seat, weight
        if not self.is_on or graph.seat != plan.child:
            return prepared.run_program()
        inputs = prepared.call.inputs
        if self._is_looking:
            prepared.call.abandon()
            if not _weigh(graph):
                raise Stop
            raise _Reached(prepared.invocation, [x.detach().clone() for x in inputs])
        number, self._current = self._current, None
        ahead = self._ahead.get(-1 if number is None else number)
        own = torch.tensor(
            number if ahead and ahead.fits(prepared) else -1, device="cpu"
        )
        numbers = self._ranks.gather(own, "whether a rehearsal has held")
        if ahead is None or own < 0 or (numbers != own).any():
            return prepared.run_program()
        ahead.sources = inputs
        if not self._engine.parents.is_rehearsing:
            graph.note_run(is_compiled=True)
            plan.pipelined += 1
        anchor = torch.empty(0, device=self._ranks.device, requires_grad=True)
        return prepared.finish(_Postponed.apply(ahead, anchor))

    def list_shared(self, number: int, loss: Tensor) -> set[Any]:
        """The nodes of autograd that the loss reaches, and later the child's inputs."""
        sources = self._ahead[number].sources if number in self._ahead else ()
        return (behind := _list_nodes(sources)) and behind & _list_nodes([loss])

    def finish(self, number: int, defers: bool) -> None:
        """After the backward of a micro-batch's loss. With `defers`, gradients are held
        back until the last backward of the step."""
        engine, is_last = self._engine, number + 1 == len(self._requests)
        if not (self.is_on and (is_last or (number + 1) % self._length == 0)):
            return
        wave = [self._ahead.pop(n) for n in sorted(self._ahead) if n <= number]
        own = [sorted(ahead.cotangents) for ahead in wave]
        everyones = self._ranks.exchange(own, "the cotangents of a wave")
        # Data ranks run one backward, so an output that any has used counts for all.
        arrived = [sorted(set().union(*each)) for each in zip(*everyones, strict=True)]
        cotangents = [
            {
                n: ahead.cotangents.get(
                    n, ahead.outputs[n].new_zeros(()).expand_as(ahead.outputs[n])
                )
                for n in numbers
            }
            for ahead, numbers in zip(wave, arrived, strict=True)
            if numbers
        ]
        wave = list(itertools.compress(wave, arrived))
        if not wave:
            return
        assert engine.pipeline is not None
        with engine.scope.deferring(defers and not is_last), torch.no_grad():
            engine.pipeline.run_backwards([ahead.batch for ahead in wave], cotangents)
        while wave:
            ahead = wave.pop(0)
            with engine.scope.deferring(defers and bool(wave or not is_last)):
                pass_gradients_on([ahead.batch], [ahead.sources])
