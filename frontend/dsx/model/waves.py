"""Keeps a pipeline full although the model's own forward runs eagerly.

The Python of each micro-batch must run whole, and in turn. So for a wave of them, it is
first rehearsed as far as the child that has the layers. Those calls go through the
stages together. Then the Python runs for real, and is given their results if its
arguments are the same, bit for bit. Their backwards wait for the end of the wave.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dsx.capture import EagerResult, Request
from dsx.capture.breaks.policy import Break
from dsx.capture.loss_weights import Counts
from dsx.capture.monkeypatch import assigned
from dsx.capture.signals import Stop
from dsx.capture.watch import Opaque
from dsx.execution.autograd_node import is_compiled_call, list_edges
from dsx.execution.invocation import Invocation
from dsx.execution.prepared import Prepared
from dsx.model.engine import Engine
from dsx.model.lookahead import Lookahead, weigh
from dsx.model.micro_batches import rehearse_counts

# The steps until the next try, after a rehearsal has shown that they cannot be had.
_REST = 100
_CAUSE = Break("another micro-batch of the step cannot be captured", is_lasting=False)


class _Reached(BaseException):
    def __init__(self, invocation: Invocation, inputs: list[Tensor]) -> None:
        super().__init__()
        self.invocation, self.inputs = invocation, inputs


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


class Waves:
    """For one step. Unless it `is_on`, it only finds the child to pipeline."""

    def __init__(self, engine: Engine, requests: Sequence[Request]) -> None:
        self._engine, self._ranks, self._requests = engine, engine.ranks, requests
        self._lookahead = Lookahead(engine, len(requests))
        self._length = self._lookahead.length
        self.is_on = False
        # Those of all micro-batches, if a rehearsal has given them.
        self.counts: list[Counts] | None = None
        self._waves: set[int] = set()
        # The micro-batch whose Python is running, until it has called the child.
        self._current: int | None = None
        self._is_looking = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around the step."""
        engine, plan = self._engine, self._engine.waves
        plan.count, plan.pipelined = len(self._requests), 0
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
        self._lookahead.clear()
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
        self._lookahead.start(numbers.start, calls)

    def _run_program(self, prepared: Prepared) -> Any:
        """Of any child, which all ranks are about to run."""
        plan, graph = self._engine.waves, prepared.invocation.graph
        if graph.seat.number and (weight := weigh(graph)) > plan.weight:
            plan.child, plan.weight = graph.seat, weight
        if not self.is_on or graph.seat != plan.child:
            return prepared.run_program()
        inputs = prepared.call.inputs
        if self._is_looking:
            prepared.call.abandon()
            if not weigh(graph):
                raise Stop
            raise _Reached(prepared.invocation, [x.detach().clone() for x in inputs])
        number, self._current = self._current, None
        return self._lookahead.serve(number, prepared)

    def list_shared(self, number: int, loss: Tensor) -> set[Any]:
        """The nodes of autograd that the loss reaches, and later the child's inputs."""
        sources = self._lookahead.get_sources(number)
        return (behind := _list_nodes(sources)) and behind & _list_nodes([loss])

    def finish(self, number: int, defers: bool) -> None:
        if self.is_on:
            self._lookahead.finish(number, defers)
