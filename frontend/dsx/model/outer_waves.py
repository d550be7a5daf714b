"""Keeps a pipeline full although the script's code computes each loss around a call of
the model, as a Trainer's `compute_loss` does.

That code is rehearsed as far as the call, and so is the model's Python. Both then run
for real, whole and in turn.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from dsx.capture.breaks.quarantine import Quarantine
from dsx.capture.monkeypatch import assigned, patched
from dsx.capture.signals import Stop
from dsx.capture.watch import Opaque
from dsx.execution.invocation import Invocation
from dsx.execution.prepared import Prepared
from dsx.model.calls import ModuleCall
from dsx.model.engine import Engine
from dsx.model.entry import find_forward
from dsx.model.lookahead import Lookahead, weigh
from dsx.state.backward_pass import backward_pass

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Reached(BaseException):
    """Has the arguments of the model's call."""


def _stop_at_call(model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
    """Any other module with parameters ends the rehearsal, as it may be compiled."""
    call = torch.nn.Module.__call__

    def stop(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not any(True for _ in module.parameters()):
            return call(module, *args, **kwargs)
        given = (x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        # The code before the call would not get its gradient in time.
        takes_gradients = any(each.requires_grad for each in given)
        if module is not model or takes_gradients or not torch.is_grad_enabled():
            raise Stop
        raise _Reached(tree_map_only(Tensor, Tensor.clone, (args, kwargs)))

    return patched(torch.nn.Module, "__call__", stop)


class OuterWaves:
    """For one step. `compute` gives the loss of a copy of each of `batches`, which are
    mappings. `code` has the script's functions and objects that it uses."""

    def __init__(
        self,
        engine: Engine,
        compute: Callable[[Any], Any],
        code: Any,
        batches: Sequence[Any],
    ) -> None:
        self._engine, self._batches = engine, batches
        self._compute, self._code = compute, code
        self._lookahead = Lookahead(engine, len(batches))
        engine.waves.count, engine.waves.pipelined = len(batches), 0
        self._number = 0
        self._is_on = self._is_served = False
        self._writes = 0

    def _find_arguments(self, batches: Sequence[Any]) -> list[Arguments]:
        engine, found = self._engine, []
        quarantine = Quarantine(engine.model, engine.ranks.device)
        with (
            contextlib.suppress(Exception, Opaque, Stop),
            _stop_at_call(engine.model),
            quarantine.entered(self._code, [dict(batch) for batch in batches]),
        ):
            for batch in batches:
                try:
                    self._compute(batch)
                    break
                except _Reached as call:
                    found.append(call.args[0])
        return found

    def _prepare(self, calls: list[Arguments]) -> list[tuple[Invocation, list[Tensor]]]:
        engine, root, found = self._engine, self._engine.entries.root, []
        forward = find_forward(engine).original
        requests = [engine.make_request(forward, *call) for call in calls]
        with (
            contextlib.suppress(Exception, Opaque, Stop),
            engine.parents.rehearsing(engine.model, requests),
        ):
            for request in requests:
                if root.cache.tracer.is_eager(request):
                    break
                prepared = ModuleCall(engine, root, request, False).prepare()
                if not isinstance(prepared, Prepared):
                    break
                prepared.call.abandon()
                if not weigh(prepared.invocation.graph):
                    break
                inputs = [each.detach().clone() for each in prepared.call.inputs]
                found.append((prepared.invocation, inputs))
        return found

    def _start(self, first: int) -> bool:
        engine = self._engine
        batches = self._batches[first : first + self._lookahead.length]
        if engine.pipeline is None or engine.options.memory_budget or len(batches) < 2:
            return False
        calls = self._find_arguments(batches)
        self._writes = engine.ranks.negotiator.writes
        with engine.calling(with_peers=True):
            return self._lookahead.start(first, self._prepare(calls))

    def _run_program(self, prepared: Prepared) -> Any:
        if self._is_served or prepared.invocation.graph.seat.number:
            return prepared.run_program()
        self._is_served = True
        is_stale = self._writes != self._engine.ranks.negotiator.writes
        takes_gradients = any(each.requires_grad for each in prepared.call.inputs)
        number = None if is_stale or takes_gradients else self._number
        return self._lookahead.serve(number, prepared)

    @contextlib.contextmanager
    def running_next(self) -> Iterator[None]:
        """Around the loss of the next micro-batch, and its backward."""
        engine, number = self._engine, self._number
        if number % self._lookahead.length == 0:
            self._is_on = self._start(number)
        self._is_served = not self._is_on
        with assigned(engine.parents, "pipeliner", self._run_program):
            yield
        self._number += 1
        if self._is_on and self._lookahead.ends_wave(number):
            with backward_pass():
                engine.trained.note_backward()
                self._lookahead.finish(number, engine.can_defer)
